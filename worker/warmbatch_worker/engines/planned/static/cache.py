"""The KV cache's tensors.

A layer's keys, and its values, are `[blocks, kv_heads, STATIC_BLOCK_SIZE, head_size]`, so that a range of blocks is a
batch of matrices as it lies. They are held flat, with one vector to a row: Gaudi's compiler keeps a write in place
only if it goes to a whole tensor, and not to a view.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE, CacheShape
from warmbatch_worker.engines.planned.layout import Integers
from warmbatch_worker.engines.planned.static.kernels import Fp8Kernels

_HEADROOM = 2  # A job's values may be this many times the largest that the calibration saw.
_WEIGHT_SCALE = 2**-7  # Attention's weights are at most 1.


class Fp8Scales(NamedTuple):
    """One layer's scales. They are tensors, since numbers would be compiled into each layer's graph."""

    query: Tensor
    key: Tensor
    value: Tensor
    weight: Tensor


@dataclass(frozen=True)
class CachedStates:
    """One layer's keys, or its values."""

    rows: Tensor
    kv_heads: int

    def write(self, rows: Tensor, states: Tensor) -> None:
        self.rows.index_copy_(0, rows, states.flatten(0, 1))

    def first_blocks(self, count: int) -> Tensor:
        """Return the first blocks where they lie, as `[count, kv_heads, STATIC_BLOCK_SIZE, head_size]`."""
        return self.rows.view(-1, self.kv_heads, STATIC_BLOCK_SIZE, self.rows.shape[1]).narrow(0, 0, count)

    def gather(self, matrices: Tensor) -> Tensor:
        """Return a copy of the blocks that `matrices_of` names, end to end, as `[1, kv_heads, slots, head_size]`."""
        size = self.rows.shape[1]
        return self.rows.view(-1, STATIC_BLOCK_SIZE, size).index_select(0, matrices).view(1, self.kv_heads, -1, size)


class LayerCache(NamedTuple):
    keys: CachedStates
    values: CachedStates
    scales: Fp8Scales | None  # None unless the cache is in FP8.


class StaticCache:
    def __init__(
        self, shape: CacheShape, block_count: int, like: Tensor, fp8: Fp8Kernels | None, ranges: Tensor | None
    ) -> None:
        """`ranges` has each layer's largest query, key and value. An FP8 cache without them has scales of 1."""
        self._kv_heads = shape.kv_heads
        size = block_count * shape.kv_heads * STATIC_BLOCK_SIZE, shape.head_size

        def empty() -> CachedStates:
            # Zeros, because hidden slots are cancelled by multiplying with zero.
            return CachedStates(like.new_zeros(size, dtype=fp8.storage if fp8 else like.dtype), shape.kv_heads)

        self.layers = [
            LayerCache(empty(), empty(), _scales(None if ranges is None else ranges[layer], fp8, like) if fp8 else None)
            for layer in range(shape.layers)
        ]

    def rows_of(self, slots: Integers) -> Integers:
        """Return the rows that hold those slots, each slot's heads side by side."""
        blocks, offsets = np.divmod(slots[:, None], STATIC_BLOCK_SIZE)
        rows: Integers = (blocks * self._kv_heads + np.arange(self._kv_heads)) * STATIC_BLOCK_SIZE + offsets
        return rows.ravel()

    def matrices_of(self, blocks: Integers) -> Integers:
        """Return the numbers of those blocks' matrices, head by head."""
        return (blocks * self._kv_heads + np.arange(self._kv_heads)[:, None]).ravel()

    def clear(self) -> None:
        for tensor in self._tensors():
            tensor.zero_()

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        """Copy rows in every layer. All are read before any is written, so two rows can trade places."""
        for tensor in self._tensors():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _tensors(self) -> list[Tensor]:
        return [states.rows for layer in self.layers for states in (layer.keys, layer.values)]


def _scales(ranges: Tensor | None, fp8: Fp8Kernels, like: Tensor) -> Fp8Scales:
    """Return the smallest powers of two that bring the ranges within FP8's. Scaling by those rounds nothing."""
    scales = [1.0] * 3
    if ranges is not None:
        fitting = (ranges * _HEADROOM / fp8.largest).log2().ceil().exp2()
        scales = torch.where(ranges > 0, fitting, 1.0).tolist()
    return Fp8Scales(*(torch.tensor(scale).to(like.device) for scale in (*scales, _WEIGHT_SCALE)))
