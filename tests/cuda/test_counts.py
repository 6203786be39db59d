"""The targets for an H100, asserted from what `bench/cards.py` counts at Llama-3.1-8B's sizes."""

import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from triton.runtime import interpreter

from support.cuda import CARD, HAS_CARD, launches_through
from support.models.decoders import CONTEXT, VARIANTS, tiny_model
from support.prefix_trees import steps_for
from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Span, Step
from warmbatch_worker.engines.planned.triton_backend import tiles
from warmbatch_worker.engines.planned.triton_backend.backend import TritonBackend
from warmbatch_worker.engines.planned.triton_backend.card import TileSizes
from warmbatch_worker.engines.planned.triton_backend.inputs import StepInputs
from warmbatch_worker.engines.planned.triton_backend.kernels.attention import attend
from warmbatch_worker.engines.planned.windows import Window

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from counting.cuda.kernel_costs import kernel_cost
from counting.cuda.meter import Counts, Meter
from counting.cuda.steps import CACHED_TOKENS, CountedWorker
from counting.models import MODELS
from counting.records import SHARED, SHARED_GREEDY, UNSHARED

pytestmark = pytest.mark.skipif(HAS_CARD, reason="the counts take the stand-in")

LLAMA = MODELS["llama-8b"]
PREFIX_BYTES = 2 * SHARED.shared_tokens * LLAMA.token_values


@pytest.fixture(scope="module")
def worker():
    return CountedWorker(LLAMA, "bfloat16")


@pytest.mark.parametrize("case", [UNSHARED, SHARED, SHARED_GREEDY], ids=str)
def test_a_decode_step_is_one_graph_and_one_sync_and_moves_little_more_than_it_must(worker, case):
    step = worker.decode(case)
    assert step.missed_in_decoding() == []
    assert step.counts.moved > step.necessary_bytes
    assert step.counts.uploads == (2 if case.temperature else 1)  # The second has the random numbers.
    # A tile has 32 of the 256 rows.
    assert step.counts.loaded_again == (7 * PREFIX_BYTES if case.shared_tokens else 0)


def test_faults_miss_their_targets(worker, monkeypatch):
    assert CountedWorker(LLAMA, "bfloat16", enforce_eager=True).decode(UNSHARED).missed_in_decoding() == [
        "one launch of a graph"
    ]
    monkeypatch.setattr(tiles, "_LONG_BRANCH", 0)  # Then no two rows are in one tile.
    assert worker.decode(SHARED).counts.loaded_again == 255 * PREFIX_BYTES


def test_a_prefills_cost_grows_no_faster_than_its_arithmetic(worker):
    steps = [worker.prefill(cached) for cached in CACHED_TOKENS]
    assert len({step.counts.other_kernels for step in steps}) == 1
    assert all(1 <= step.flops / step.necessary_flops < 1.01 for step in steps)
    for shorter, longer in pairwise(steps):
        growth = longer.necessary_flops / shorter.necessary_flops
        assert longer.counts.moved <= growth * shorter.counts.moved
        assert longer.seconds <= growth * shorter.seconds


@pytest.mark.parametrize("window", [0, 70])
def test_attentions_counted_bytes_are_those_that_the_interpreter_moves(monkeypatch, window):
    shape = CacheShape(layers=1, heads=8, kv_heads=1, head_size=16)
    sizes = TileSizes.on(CARD, shape, torch.float16, fp8_cache=False)
    inputs = StepInputs(tokens=256, rows=4, context=256, tile_tokens=sizes.wide_tokens, device="cpu")
    cache = torch.zeros(16 * BLOCK_SIZE, 2, 1, 16, dtype=torch.float16)
    moved = []
    counted = []

    def watch(name, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def watched(builder, pointers, *rest, **keywords):
            if (element := pointers.get_element_ty()).is_floating():  # The integers are the small plan.
                moved.append(int(rest[mask_at].data.sum()) * element.primitive_bitwidth // 8)
            return access(builder, pointers, *rest, **keywords)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, watched)

    def count(kernel, launch, arguments, keywords):
        cost = kernel_cost(kernel, arguments, keywords, torch.Tensor.numpy)
        counted.append(cost.moved + cost.loaded_again)
        launch()

    watch("create_masked_load", 0)
    watch("create_masked_store", 1)
    with launches_through(count):
        for step, _ in steps_for([[1] * 150, [1] * 140 + [2] * 3, [1] * 70, [3] * 9], 16, answer=2, budget=256):
            inputs.upload(step)
            query = torch.zeros(len(step.tokens), 8, 16, dtype=torch.float16)
            attend(query, cache, inputs.parts, AttentionParams(1.0), Window(window), sizes, CARD)
    assert sum(moved) == sum(counted) > 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_dense_model_uploads_or_reads_back_anything_in_a_graph(variant):
    model = tiny_model(variant).to("meta")
    meter = Meter()
    with meter.running():
        backend = TritonBackend(model, context=CONTEXT, rows=4, tokens=8, card=CARD, record=None)
        backend.allocate(1)
        meter.counts = counts = Counts()
        backend.forward(Step(tokens=[3, 4], spans=[Span(0, 2, [0])]))
    assert (backend.runs_ahead, counts.uploads, counts.syncs) == (True, 1, 0)
