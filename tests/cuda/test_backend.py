"""Whole models on the Triton back end, against transformers."""

import pytest
import torch

from support.cuda import CARD, DEVICE, HAS_CARD, new_graphs
from support.engines import generate, make_sequence
from support.models.decoders import CONTEXT, MIXTURES, VARIANTS, tiny_model
from support.workers import prompt_of
from warmbatch_worker.engines.planned.speculation.costs import StepCosts
from warmbatch_worker.engines.planned.speculation.ngram import NgramDrafter
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.planned.triton_backend.backend import TritonBackend
from warmbatch_worker.engines.planned.triton_backend.kernels.elementwise import quantize

# Two rows share a whole block and part of the next, and two are samples of one prompt.
PROMPTS = [prompt_of(70), prompt_of(70)[:66] + prompt_of(3), prompt_of(2), prompt_of(2)]
SHORT_PROMPTS = PROMPTS if HAS_CARD else [prompt_of(23), prompt_of(23)[:5] + prompt_of(2)]
# The interpreter is slow, and these take the same paths as others.
ALIKE = ("llama", "llama-wide", "qwen2-plain", "gemma", "granite", "ministral", "olmo2", "qwen3-moe")


def backend_for(model, record=None, tokens=128, rows=4):
    backend = TritonBackend(model.to(DEVICE), context=CONTEXT, rows=rows, tokens=tokens, card=CARD, record=record)
    assert backend.runs_ahead, "It has fallen back to torch's operations."
    backend.allocate(12)
    backend.warm_up()
    return backend


def assert_like_transformers(model, sequences, tolerance=2e-4):
    for one in sequences:
        logits = model(torch.tensor([one.prompt + one.tokens])).logits[0, len(one.prompt) - 1 : -1]
        expected = logits.float().log_softmax(-1)[range(len(one.tokens)), one.tokens]
        assert len(one.tokens) == one.params.max_tokens
        assert [score.logprob for score in one.scores] == pytest.approx(expected.tolist(), abs=tolerance)
        if model.dtype == torch.float32:
            assert one.tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize("variant", [name for name in VARIANTS | MIXTURES if HAS_CARD or name not in ALIKE])
def test_each_model_type_gives_transformers_tokens(variant):
    sequences = [make_sequence(prompt, 3) for prompt in SHORT_PROMPTS]
    generate(backend_for(tiny_model(variant)), sequences, blocks=None, max_sequences=4, budget=128)
    assert_like_transformers(tiny_model(variant), sequences)


@pytest.mark.parametrize(
    ("variant", "dtype", "tolerance"), [("llama", torch.float16, 0.05), *[("gemma3", torch.float32, 2e-4)] * HAS_CARD]
)
def test_graphs_replay_prefills_copies_and_decode_steps(variant, dtype, tolerance):
    graphs = new_graphs()
    backend = backend_for(tiny_model(variant, dtype), graphs.record, tokens=32)
    backend._model.forward = None  # No Python of the model may run any more.
    sequences = [make_sequence(prompt, 2 + row) for row, prompt in enumerate(PROMPTS)]
    generate(backend, sequences, blocks=None, max_sequences=4, budget=32)
    assert graphs.count == 3
    assert_like_transformers(tiny_model(variant, dtype), sequences, tolerance)


@pytest.mark.slow
def test_a_page_that_has_left_its_window_serves_another_layer():
    backend = backend_for(tiny_model("gemma3"))
    sequences = [make_sequence(prompt_of(220), 4), make_sequence(prompt_of(220)[:215] + prompt_of(3), 3)]
    pages = []
    forward = backend.forward
    backend.forward = lambda step: (pages.append([list(each) for each in step.pages]), forward(step))
    generate(backend, sequences, blocks=None, max_sequences=4, budget=128)
    (_, windowed), (full, _) = pages[0], pages[1]
    assert windowed[0] in full
    assert_like_transformers(tiny_model("gemma3"), sequences)


def test_prompt_scores():
    model = tiny_model()
    sequence = make_sequence(prompt_of(12), 1, prompt_logprobs=0)
    generate(backend_for(tiny_model()), [sequence, make_sequence(prompt_of(3), 3)], blocks=None, budget=8)
    expected = model(torch.tensor([sequence.prompt])).logits[0].log_softmax(-1)[range(11), sequence.prompt[1:]]
    assert [score.logprob for score in sequence.prompt_scores] == pytest.approx(expected.tolist(), abs=2e-4)


def test_speculation():
    speculator = Speculator(NgramDrafter(), 3)
    speculator.costs = StepCosts(sizes=[1, 128], seconds=[1.0, 1.0])
    sequences = [make_sequence([5, 6] * length, 6, logit_bias={5: 30.0}) for length in (2, 4)]
    generate(backend_for(tiny_model()), sequences, blocks=None, max_sequences=4, budget=128, speculator=speculator)
    assert sum(one.accepted for one in sequences) > 0
    for one in sequences:
        expected = tiny_model()(torch.tensor([one.prompt + [5] * 5])).logits[0, -6:].log_softmax(-1)[:, 5]
        assert [score.logprob for score in one.scores] == pytest.approx(expected.tolist(), abs=2e-4)


def test_new_weights_reach_the_joined_projections_and_the_graphs():
    backend = backend_for(tiny_model("llama-biases"), new_graphs().record, tokens=8)
    backend.swap_weights(backend.prepare_swap(tiny_model("llama-biases", seed=1)))
    generate(backend, [sequence := make_sequence(prompt_of(5), 3)], blocks=None, budget=8)
    assert_like_transformers(tiny_model("llama-biases", seed=1), [sequence])


def test_values_are_rounded_to_fp8_as_torch_rounds_them():
    every_half = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.float16).float()
    rounded = quantize(every_half[None].to(DEVICE), torch.tensor(1.0, device=DEVICE))[0].cpu()
    expected = every_half.clamp(-448, 448).to(torch.float8_e4m3fn)
    torch.testing.assert_close(rounded.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
