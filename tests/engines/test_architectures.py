"""In float32 the engine gives transformers' own greedy tokens."""

from functools import cache

import pytest
import torch

from support.engines import BACKENDS, backend_for, backend_of, generate, make_sequence, prompt_tree
from support.models.decoders import MIXTURES, VARIANTS, tiny_model
from warmbatch_worker.architectures.table import model_types, why_not_planned
from warmbatch_worker.engines.planned.static.mixture import make_mixtures_static
from warmbatch_worker.errors import NotFinite, OutOfMemory, WarmbatchError

NEW_TOKENS = 9


@cache
def reference(variant):
    """For each prompt alone and without a cache: the greedy tokens, and the log-probability of every token."""
    model, expected = tiny_model(variant), []
    for prompt in prompt_tree():
        tokens = torch.tensor(prompt)
        for _ in range(NEW_TOKENS):
            logprobs = model(tokens[None], use_cache=False).logits[0].log_softmax(-1)
            tokens = torch.cat([tokens, logprobs[-1].argmax()[None]])
        expected.append((tokens[len(prompt) :].tolist(), logprobs.gather(1, tokens[1:, None])[:, 0].tolist()))
    return expected


def test_every_supported_architecture_is_tested():
    assert {kind for kind, _ in (VARIANTS | MIXTURES).values()} == set(model_types(lambda each: each.planned))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", BACKENDS)
def test_greedy_tokens_equal_transformers(kind, variant):
    assert_equals_transformers(kind, variant)


@pytest.mark.parametrize("variant", MIXTURES)
@pytest.mark.parametrize("kind", BACKENDS)
def test_so_do_those_of_a_mixture_of_experts(kind, variant):
    assert_equals_transformers(kind, variant)


@pytest.mark.parametrize("variant", MIXTURES)
def test_a_static_mixture_is_one_graph_for_any_routing_and_drops_no_token(variant):
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    if reason := why_not_planned((model := tiny_model(variant)).config):
        pytest.skip(reason)
    original = first_mixture(model)
    make_mixtures_static(model)
    torch._dynamo.reset()
    compiled = torch.compile(first_mixture(model), backend=keep, fullgraph=True)
    spread = torch.randn(1, 64, model.config.hidden_size)
    crowded = spread[:, :1].repeat(1, 64, 1)  # Every token goes to the same experts.
    for states in (spread, crowded):
        ours, theirs = (out[0] if isinstance(out, tuple) else out for out in (compiled(states), original(states)))
        torch.testing.assert_close(ours, theirs.view(states.shape), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


def test_an_expert_that_overflows_spoils_only_the_tokens_that_chose_it():
    model = tiny_model("mixtral")
    make_mixtures_static(model)
    mixture = first_mixture(model)
    mixture.experts.members[0].down_proj.weight.fill_(torch.inf)
    states = torch.randn(64, model.config.hidden_size)
    chose_it = ((states @ mixture.router.T).topk(2).indices == 0).any(-1)
    assert 0 < chose_it.sum() < 64
    out = mixture(states)
    assert (out[0] if isinstance(out, tuple) else out).isfinite().all(-1).equal(~chose_it)


def first_mixture(model):
    parts = dict(model.model.layers[0].named_children())
    return parts.get("mlp") or parts.get("feed_forward") or parts["block_sparse_moe"]


def assert_equals_transformers(kind, variant):
    backend = backend_for(kind, variant)
    for shape in (
        {},
        {"budget": 17},
        {"max_sequences": 1},
        {"blocks": 5 if kind in ("static", "cuda-graphs") else 6, "budget": 100},
    ):
        sequences = [make_sequence(prompt, NEW_TOKENS) for prompt in prompt_tree()]
        engine = generate(backend, sequences, **shape)
        assert bool(engine.scheduler.preemptions) == ("blocks" in shape)
        for one, (tokens, logprobs) in zip(sequences, reference(variant), strict=True):
            assert one.tokens == tokens
            assert [score.logprob for score in one.scores] == pytest.approx(logprobs[-NEW_TOKENS:], abs=3e-3)


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", BACKENDS)
def test_prompts_are_scored_even_where_they_are_cached(kind, variant):
    sequences = [make_sequence(prompt, NEW_TOKENS, prompt_logprobs=1) for prompt in prompt_tree()]
    generate(backend_for(kind, variant), sequences, blocks=6, budget=50)
    for one, (_, logprobs) in zip(sequences, reference(variant), strict=True):
        assert [score.logprob for score in one.prompt_scores + one.scores] == pytest.approx(logprobs, abs=3e-3)


@pytest.mark.parametrize("variant", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("kind", BACKENDS)
def test_bfloat16_stays_close_to_float32(kind, variant):
    sequences = [make_sequence(prompt, 1, prompt_logprobs=0) for prompt in prompt_tree()]
    generate(backend_for(kind, variant, torch.bfloat16), sequences)
    errors = [
        abs(score.logprob - exact)
        for one, (_, logprobs) in zip(sequences, reference(variant), strict=True)
        for score, exact in zip(one.prompt_scores, logprobs, strict=False)
    ]
    assert 0 < sum(errors) / len(errors) < 0.1


def test_a_model_that_computes_nan_stops_the_engine_instead_of_answering():
    from warmbatch_worker.engines.planned.cpu.backend import CpuBackend

    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    with pytest.raises(WarmbatchError, match="NaN"):
        generate(CpuBackend(model, 64), [make_sequence([5, 6], 2)])


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (lambda: None, NotFinite),
        (lambda: torch.empty(2**60, dtype=torch.uint8), OutOfMemory),
        (lambda: bytes(2**60), OutOfMemory),
    ],
    ids=["nan", "torch-memory", "python-memory"],
)
def test_an_engine_that_is_reset_after_a_failed_step_answers_as_before(kind, variant, fault, raised, monkeypatch):
    model = tiny_model(variant, tie_word_embeddings=False)
    model.get_input_embeddings().weight[77] = torch.nan
    backend = backend_of(kind, model)
    engine = generate(backend, [before := make_sequence([5, 6, 7], 4)])
    engine.add([make_sequence([5, 6, 77] * 30, 4)])
    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(backend, "forward", lambda step, forward=backend.forward: (fault(), forward(step))[1])
        engine.step()
    engine.reset()
    engine.add([after := make_sequence([5, 6, 7], 4)])
    while not after.finished:
        engine.step()
    assert (after.tokens, after.scores) == (before.tokens, before.scores)
