"""What the static mode promises beyond the tokens, which test_architectures.py checks for every back end."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support.engines import backend_for, generate, make_sequence, prompt_tree
from support.models.decoders import CONTEXT, VOCABULARY, tiny_model
from support.workers import ROWS, choices, request, tokens, worker_for
from warmbatch_worker.config.settings import Fp8Settings
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.static.buckets import BucketLimits, Buckets
from warmbatch_worker.engines.planned.step import BlockCopy, Span, Step
from warmbatch_worker.engines.planned.torch_backend.work_items import PendingCopies


class Operations(TorchDispatchMode):
    """Every operation that runs, with the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        shapes = tuple(tuple(each.shape) for each in tree_leaves(arguments) if isinstance(each, torch.Tensor))
        self.seen.add((operation, shapes))
        return operation(*arguments, **keywords or {})


def varied_requests(count):
    choices = random.Random(count)
    trunk = [choices.randrange(3, VOCABULARY) for _ in range(200)]
    kinds = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9, "n": 3}, {"temperature": 1.0, "top_k": 5}]
    prompts = (trunk[: choices.randrange(200)] + choices.sample(trunk, choices.randrange(1, 30)) for _ in range(count))
    return [request(prompt, choices.randrange(1, 25), seed=at, **kinds[at % 4]) for at, prompt in enumerate(prompts)]


def test_no_operation_meets_a_new_shape_after_the_warm_up_and_answers_are_the_dynamic_modes(model_folder):
    limits = {"max_num_seqs": 20, "max_num_batched_tokens": 100}
    worker = worker_for(model_folder, static_shapes=True, **limits)
    with Operations() as warm_up:
        worker.engine.backend.warm_up()
    assert worker.padded_share() is None
    with Operations() as job:
        static = tokens(worker, varied_requests(60))
    assert job.seen <= warm_up.seen
    assert static == tokens(worker_for(model_folder, **limits), varied_requests(60))
    assert 0 < worker.padded_share() < 0.6


def test_a_prefix_is_computed_once():
    computed = []
    for kind in ("cpu", "static"):
        generate(backend_for(kind), sequences := [make_sequence(prompt, 3) for prompt in prompt_tree()])
        computed.append(sum(one.prompt_computed for one in sequences))
    distinct = len({tuple(prompt[: end + 1]) for prompt in prompt_tree() for end in range(len(prompt))})
    assert computed == [distinct, distinct]


@pytest.mark.parametrize("variant", ["llama", "gemma2", "gemma3", "phi3", "gpt2", "gpt_neox"])
def test_a_step_never_reads_a_value_back(variant, monkeypatch):
    """A tensor on the meta device has none, so any such read raises."""
    monkeypatch.setattr(torch, "autocast", lambda **_: nullcontext())  # transformers 4 asks for it even there.
    backend = StaticBackend(tiny_model(variant).to("meta"), CONTEXT, 8, 128, GraphSupport())
    backend.allocate(8)
    backend.forward(Step([5] * 71, [Span(9, 1, [0]), Span(3, 70, [1, 2])], [BlockCopy(0, 1, 3)], [0, 70]))
    assert backend.logits([0, 1]).shape == (4, VOCABULARY)


def compiled_whole(graphs):
    def keep(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    return lambda module: torch.compile(module, backend=keep, fullgraph=True, dynamic=False)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "qwen3", "gemma2", "gpt2"])
def test_each_shape_compiles_as_one_graph_in_the_warm_up(variant):
    backend = StaticBackend(tiny_model(variant), 128, 4, 8, GraphSupport(compiled_whole(graphs := [])))
    backend.allocate(16)
    backend.warm_up()
    assert len(graphs) == len(backend.buckets.shapes)
    prompts = [prompt[:70] for prompt in prompt_tree()]
    ours, theirs = ([make_sequence(prompt, 5) for prompt in prompts] for _ in range(2))
    generate(backend, ours, blocks=None, max_sequences=4, budget=8)
    generate(backend_for("cpu", variant), theirs)
    assert ([one.tokens for one in ours], len(graphs)) == ([one.tokens for one in theirs], len(backend.buckets.shapes))


@pytest.mark.slow
def test_in_fp8_it_answers_as_the_dynamic_mode_and_is_one_graph(model_folder, tmp_path):
    options = {
        "engine": "planned",
        "fp8": Fp8Settings(min_agreement=0.3),
        "store": tmp_path,
        "max_num_batched_tokens": 64,
    }
    static, dynamic = (worker_for(model_folder, static_shapes=shapes, **options) for shapes in (True, None))
    assert (static.profile.variant, static.profile.engine) == (dynamic.profile.variant, "planned")
    assert 0.3 < static.profile.agreement < 1
    # A value at the edge between two FP8 numbers may round either way, so only first tokens are compared.
    requests = [request(length, 1, logprobs=0) for length, _ in ROWS]
    scores = [
        [own[0].logprobs[0].token.logprob for own in choices(each, requests)]
        for each in (static, dynamic, worker_for(model_folder))
    ]
    gaps = np.abs(np.array(scores[1:]) - scores[0])
    assert (np.median(gaps[0]) < 1e-4, np.median(gaps[1]) > 1e-2) == (True, True)

    backend = static.engine.backend
    backend._run = compiled_whole(graphs := [])(backend._module)
    assert (len(tokens(static, [request(3, 1)])), len(graphs)) == (1, 1)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 500), st.integers(1, 90), st.integers(0, 8)), min_size=1, max_size=12),
    st.integers(1, 40),
    st.integers(1, 3000),
)
def test_any_step_is_cut_into_passes_in_which_each_token_visits_each_of_its_blocks_once(spans, rows, max_work_items):
    own = iter(range(100, 10_000))
    tables = [[at if at < shared else next(own) for at in range(10)] for *_, shared in spans]
    step = Step(spans=[Span(start, length, table) for (start, length, _), table in zip(spans, tables, strict=True)])
    layout = StepLayout.of(step)
    buckets = Buckets(BucketLimits(max(rows, len(layout.spans)), rows, 10, 200, max_work_items, 5.0, 1e-3))
    made = []
    for one in buckets.passes(layout):
        assert one.shape in buckets.shapes and one.tokens.stop - one.tokens.start <= one.shape.tokens
        for visits, room in zip(
            one.block_map.work_items(one.shape.groups, PendingCopies(layout)), one.shape[1:], strict=True
        ):
            assert len(visits.slots) <= room
            at, seat = np.nonzero(visits.newest >= 0)
            made += zip(one.tokens.start + visits.queries[at, seat], visits.slots[at, 0] // BLOCK_SIZE, strict=True)
    pairs = enumerate(zip(layout.spans, layout.positions, strict=True))
    assert sorted(made) == sorted((at, b) for at, (span, end) in pairs for b in tables[span][: end // BLOCK_SIZE + 1])
