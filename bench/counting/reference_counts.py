"""Counts the engine of vllm-gaudi's design, in its best form for each case."""

import math
from pathlib import Path

from habana_frameworks import card
from torch import distributed

from counting.meter import count_step
from counting.records import FINAL_TOKENS, ROWS, SHARED_TOKENS, TOKENS, Setup, SetupCounts, StepCounts
from counting.reference import BLOCK_SIZE, ReferenceEngine, ReferenceRow, ReferenceWeights

_CACHE_SHARE = 0.9 * 0.9  # Of the free memory: `gpu_memory_utilization`, less the tenth of it that is kept for graphs.


def count_reference(setup: Setup, _: Path) -> SetupCounts:
    sizes = setup.sizes
    if sizes.ranks > 1:
        import habana_frameworks.torch.distributed.hccl  # noqa: F401

        distributed.init_process_group("hccl", rank=0, world_size=sizes.ranks, store=distributed.HashStore())
    weights = ReferenceWeights.empty(sizes, setup.dtype, setup.card.device)
    weight_bytes = card.memory.in_use
    block_bytes = BLOCK_SIZE * sizes.token_values * weights.layers[0].qkv.itemsize
    blocks = int((setup.card.memory - weight_bytes) * _CACHE_SHARE) // block_bytes
    _, unshared = _count_step(setup, weights, blocks, shared_tokens=0)
    held_bytes, shared = _count_step(setup, weights, blocks, SHARED_TOKENS)
    return SetupCounts(
        setup=setup,
        weight_bytes=weight_bytes,
        held_bytes=held_bytes,
        warm_up_bytes=0,
        peak_bytes=card.memory.peak,
        compilations=None,
        unshared=unshared,
        shared=shared,
    )


def _count_step(setup: Setup, weights: ReferenceWeights, blocks: int, shared_tokens: int) -> tuple[int, StepCounts]:
    """Return the memory held and a step's counts. Only prefix caching shares blocks, and it needs the gather."""
    engine = ReferenceEngine(setup.sizes, weights, blocks, is_contiguous=not shared_tokens)
    shared = shared_tokens // BLOCK_SIZE
    own = TOKENS // BLOCK_SIZE - shared
    row_count = min(ROWS, (blocks - shared) // (math.ceil(FINAL_TOKENS / BLOCK_SIZE) - shared))
    starts = range(shared, shared + row_count * own, own)
    rows = [ReferenceRow(0, TOKENS - 1, [*range(shared), *range(start, start + own)]) for start in starts]
    return card.memory.in_use, count_step(setup, lambda: len(engine.sample(rows)), weights.matrices(), shared_tokens)
