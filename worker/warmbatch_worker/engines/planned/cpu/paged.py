"""The CPU's KV cache, and the working memory of the attention over it."""

import numpy as np

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, AttentionParams, CacheShape
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, lazy_zeros, whole_vectors
from warmbatch_worker.engines.planned.cpu.attention import Scratch, attend, write_cache
from warmbatch_worker.engines.planned.cpu.matmul import TILE_ROWS, Array
from warmbatch_worker.engines.planned.cpu.simd import LANES
from warmbatch_worker.engines.planned.layout import StepLayout

_QUERIES_AT_ONCE = 96  # Enough to repay reading a block, few enough that their scores stay in the cache.


class PagedAttention:
    def __init__(self, shape: CacheShape, arithmetic: Arithmetic, fp8_cache: bool = False) -> None:
        self.shape = shape
        self._out = Buffer(arithmetic.inputs)
        if fp8_cache:
            arithmetic = Arithmetic(storage=np.uint8, inputs=np.float32, threads=arithmetic.threads)
        self._arithmetic = arithmetic
        self._group = shape.heads // shape.kv_heads
        self._widths = shape.head_size, whole_vectors(shape.head_size)  # Of a key, and of a value.
        slot_bytes = sum(self._widths) * np.dtype(arithmetic.storage).itemsize
        self.block_bytes: int = shape.layers * shape.kv_heads * BLOCK_SIZE * slot_bytes
        self._queries = Buffer(arithmetic.inputs)
        self._work_items = Buffer(np.int64)
        self._scores = Buffer()
        self._totals = Buffer()
        self._mixed = Buffer()
        self._weights = self._scores if arithmetic.inputs == np.float32 else Buffer(arithmetic.inputs)
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        # Zeros, because a masked slot is cancelled by multiplying with zero.
        self._layers = [
            [
                lazy_zeros((block_count, self.shape.kv_heads, BLOCK_SIZE * width), self._arithmetic.storage)
                for width in self._widths
            ]
            for _ in range(self.shape.layers)
        ]

    def begin(self, layout: StepLayout) -> None:
        """Get ready for a step."""
        shape = self.shape
        threads = self._arithmetic.threads
        tokens = len(layout.positions)
        fair_share = tokens * shape.kv_heads // (2 * threads)
        stride = max(1, min(_QUERIES_AT_ONCE // self._group, max(fair_share, TILE_ROWS // self._group)))
        queries = threads, stride * self._group
        positions = layout.tables.shape[1] * BLOCK_SIZE + LANES  # Off a power of two, so rows spread over cache sets.
        self._layout = layout
        self._result = self._out.take(tokens, whole_vectors(shape.heads * shape.head_size))
        self._scratch = Scratch(
            queries=self._queries.take(*queries, shape.head_size),
            scores=self._scores.take(*queries, positions),
            weights=self._weights.take(*queries, positions),
            totals=self._totals.take(*queries),
            mixed=self._mixed.take(*queries, self._widths[1]),
            work_items=self._work_items.take(threads, stride * layout.tables.shape[1], 5),
        )

    def __call__(self, layer: int, qkv: Array, attention_params: AttentionParams) -> Array:
        """Write the layer's cache and attend. The result is valid until the next call.

        Each row of `qkv` is a token's queries, keys and values.
        """
        layout = self._layout
        keys, values = self._layers[layer]
        write_cache(qkv, self.shape.heads, layout.slots, layout.copies, keys, values, self._arithmetic.depths_per_step)
        tokens = layout.positions, layout.horizons, layout.spans, layout.tables
        attend(qkv, keys, values, *tokens, attention_params, self._group, *self._scratch, self._result)
        return self._result
