"""The CPU's KV cache, and the working memory of the attention over it."""

import numpy as np

from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, lazy_zeros, whole_vectors
from warmbatch_worker.engines.planned.cpu.kernels.attention import (
    SEGMENT_BLOCKS,
    SEGMENT_SIZE,
    Scoring,
    Scratch,
    attend,
)
from warmbatch_worker.engines.planned.cpu.kernels.kv_cache import write_cache
from warmbatch_worker.engines.planned.cpu.kernels.matmul import TILE_ROWS, Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Step
from warmbatch_worker.engines.planned.windows import LayerGroups

_QUERIES_AT_ONCE = 96  # Enough to repay reading a block, few enough that their scores stay in the cache.
_NO_SINKS = np.zeros(0, np.float32)


class PagedAttention:
    def __init__(self, shape: CacheShape, groups: LayerGroups, arithmetic: Arithmetic, fp8_cache: bool = False) -> None:
        self.shape = shape
        self._groups = groups
        self._out = Buffer(arithmetic.inputs)
        if fp8_cache:
            arithmetic = Arithmetic(storage=np.uint8, inputs=np.float32, threads=arithmetic.threads)
        self._arithmetic = arithmetic
        self._group = shape.heads // shape.kv_heads
        self._widths = shape.head_size, whole_vectors(shape.head_size)  # Of a key, and of a value.
        slot_bytes = sum(self._widths) * np.dtype(arithmetic.storage).itemsize
        self.block_bytes: int = groups.layers * shape.kv_heads * BLOCK_SIZE * slot_bytes
        self._queries = Buffer(arithmetic.inputs)
        self._work_items = Buffer(np.int64)
        self._scores = Buffer()
        self._totals = Buffer()
        self._mixed = Buffer()
        self._weights = self._scores if arithmetic.inputs == np.float32 else Buffer(arithmetic.inputs)
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        # Zeros, because a masked slot is cancelled by multiplying with zero.
        pages = block_count * self._groups.count
        self._tensors = [
            [
                lazy_zeros((pages, self.shape.kv_heads, BLOCK_SIZE * width), self._arithmetic.storage)
                for width in self._widths
            ]
            for _ in range(self._groups.size)
        ]

    def begin(self, step: Step, layout: StepLayout) -> None:
        """Get ready for a step."""
        shape = self.shape
        threads = self._arithmetic.threads
        tokens = len(layout.positions)
        fair_share = tokens * shape.kv_heads // (2 * threads)
        stride = max(1, min(_QUERIES_AT_ONCE // self._group, max(fair_share, TILE_ROWS // self._group)))
        queries = threads, stride * self._group
        positions = SEGMENT_SIZE + LANES  # Off a power of two, so rows spread over cache sets.
        self._layouts = layout.by_group(step, self._groups.count, BLOCK_SIZE)
        self._result = self._out.take(tokens, whole_vectors(shape.heads * shape.head_size))
        self._scratch = Scratch(
            queries=self._queries.take(*queries, shape.head_size),
            scores=self._scores.take(*queries, positions),
            weights=self._weights.take(*queries, positions),
            totals=self._totals.take(*queries, 2),
            mixed=self._mixed.take(*queries, self._widths[1]),
            work_items=self._work_items.take(threads, stride * SEGMENT_BLOCKS, 5),
        )

    def __call__(self, layer: int, qkv: Array, attention_params: AttentionParams) -> Array:
        """Write the layer's cache and attend. The result is valid until the next call.

        Each row of `qkv` is a token's queries, keys and values.
        """
        place = self._groups.places[layer]
        layout = self._layouts[place.group]
        keys, values = self._tensors[place.tensor]
        write_cache(qkv, self.shape.heads, layout.slots, layout.copies, keys, values, self._arithmetic.depths_per_step)
        tokens = layout.positions, layout.horizons, layout.spans, layout.tables
        scale, softcap, sinks = attention_params
        window = self._groups.windows[layer]
        scoring = Scoring(scale=scale, softcap=softcap, window=window.size, is_chunked=window.is_chunked)
        sink_scores = _NO_SINKS if sinks is None else sinks.detach().float().numpy()
        attend(qkv, keys, values, *tokens, scoring, sink_scores, self._group, *self._scratch, self._result)
        return self._result
