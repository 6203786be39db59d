"""Counts the engine of vllm-gaudi's design, in its best form for each case."""

import math
from pathlib import Path

from habana_frameworks import card
from torch import distributed

from counting.meter import count_step
from counting.records import (
    FINAL_TOKENS,
    ROWS,
    SHARED,
    SHARED_GREEDY,
    TOKENS,
    UNSHARED,
    Setup,
    SetupCounts,
    StepCase,
    StepCounts,
)
from counting.reference import BLOCK_SIZE, ReferenceEngine, ReferenceRow, ReferenceWeights

_CACHE_SHARE = 0.9 * 0.9  # Of the free memory: `gpu_memory_utilization`, less the tenth of it that is kept for graphs.


def count_reference(setup: Setup, _: Path) -> SetupCounts:
    sizes = setup.sizes
    if sizes.ranks > 1:
        import habana_frameworks.torch.distributed.hccl  # noqa: F401

        distributed.init_process_group("hccl", rank=0, world_size=sizes.ranks, store=distributed.HashStore())
    weights = ReferenceWeights.empty(sizes, setup.dtype, setup.card.device)
    model_bytes = card.memory.in_use
    block_bytes = BLOCK_SIZE * sizes.token_values * weights.layers[0].qkv.itemsize
    blocks = int((setup.card.memory - model_bytes) * _CACHE_SHARE) // block_bytes
    engine = ReferenceEngine(sizes, weights, blocks)
    steps = {case: _count_step(setup, case, engine, blocks) for case in (UNSHARED, SHARED, SHARED_GREEDY)}
    return SetupCounts(
        setup=setup,
        model_bytes=model_bytes,
        held_bytes=card.memory.in_use,
        warm_up_bytes=None,
        peak_bytes=card.memory.peak,
        compilations=None,
        steps=steps,
    )


def _count_step(setup: Setup, case: StepCase, engine: ReferenceEngine, blocks: int) -> StepCounts:
    engine.is_contiguous = not case.shared_tokens  # Only prefix caching shares blocks, and it needs the gather.
    shared = case.shared_tokens // BLOCK_SIZE
    own = TOKENS // BLOCK_SIZE - shared
    row_count = min(ROWS, (blocks - shared) // (math.ceil(FINAL_TOKENS / BLOCK_SIZE) - shared))
    starts = range(shared, shared + row_count * own, own)
    rows = [ReferenceRow(0, TOKENS - 1, [*range(shared), *range(start, start + own)]) for start in starts]
    return count_step(setup, case, lambda: len(engine.sample(rows, case.temperature)), engine.weights.matrices())
