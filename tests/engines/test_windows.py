"""Models with windows free the pages that they have passed, and answer as before."""

import pytest
import torch

from support.engines import backend_for, generate, make_sequence
from support.models.decoders import save_model, tiny_model
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.engines.planned.windows import Window, layer_windows

pytestmark = pytest.mark.main_environment_only

# Pairs that part after 170 tokens. Whole, a row takes four blocks, and a pair six.
PROMPTS = [prompt_of(170 + first)[:170] + prompt_of(own) for first in range(3) for own in (50, 51)]


@pytest.mark.parametrize("variant", ["gemma3", "llama4", "phi3"])
@pytest.mark.parametrize("kind", ["cpu", "torch"])
def test_rows_that_would_not_fit_whole_run_together_with_transformers_answers(kind, variant):
    sequences = [make_sequence(prompt, 20) for prompt in PROMPTS]
    backend = backend_for(kind, variant)
    rows_in_step = []
    forward = backend.forward
    backend.forward = lambda step: (rows_in_step.append(len(step.spans)), forward(step))
    generate(backend, sequences, blocks=18, budget=128)
    assert max(rows_in_step) == len(PROMPTS)
    assert [one.prompt_computed for one in sequences] == [220, 51] * 3
    model = tiny_model(variant)
    for one in sequences:
        logprobs = model(torch.tensor([one.prompt + one.tokens[:-1]])).logits[0, -20:].log_softmax(-1)
        assert one.tokens == logprobs.argmax(-1).tolist()
        assert [score.logprob for score in one.scores] == pytest.approx(logprobs.amax(-1).tolist(), abs=3e-3)


def test_a_row_may_be_longer_than_the_cache_could_hold_whole(tmp_path):
    model = tiny_model("phi3", max_position_embeddings=512)
    folder = save_model(tmp_path, variant="phi3", max_position_embeddings=512)
    block_bytes = worker_for(folder).engine.backend.block_bytes
    worker = worker_for(folder, kv_cache_memory_bytes=4 * block_bytes, max_num_batched_tokens=64)
    rows = [(400, 6), (9, 6), (185, 20)]
    assert tokens(worker, [request(*row) for row in rows]) == stock_tokens(model, rows)


def test_a_window_that_covers_the_context_or_is_a_leftover_counts_as_none():
    assert layer_windows(tiny_model("gemma3").config, 22) == (Window(21), Window())
    assert layer_windows(tiny_model("gemma3").config, 21) == (Window(), Window())
    assert layer_windows(tiny_model("llama-relu").config, 256) == (Window(), Window())
