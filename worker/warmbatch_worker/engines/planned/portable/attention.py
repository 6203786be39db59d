"""Paged attention in torch. The unit of work is a block with the queries that see it, so a shared block is batched."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, CacheShape, Scoring
from warmbatch_worker.engines.planned.layout import Integers, Layout

_GROUP = 32  # Queries per visit to a block that several of them see.
_WORKSPACE = 2**25  # Elements in the largest temporary tensor.
_MASKED = -1e30  # Finite, so that a query with nothing to see in a block gives no NaN.


class _Visits(NamedTuple):
    blocks: Tensor  # [visits]
    queries: Tensor  # [visits, group]: token indices
    newest: Tensor  # [visits, group]: the query's position, counted from the block's first; -1 for padding


class PagedCache:
    def __init__(self, shape: CacheShape, block_count: int, like: Tensor) -> None:
        self.shape = shape
        # Zeros, because masked slots are cancelled by multiplying with zero.
        self.tensor = like.new_zeros(shape.layers, block_count * BLOCK_SIZE, 2, shape.kv_heads, shape.head_size)

    @staticmethod
    def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
        return shape.layers * BLOCK_SIZE * 2 * shape.kv_heads * shape.head_size * dtype.itemsize


class StepAttention:
    """One step's attention, for each layer in turn."""

    def __init__(self, cache: PagedCache, layout: Layout) -> None:
        self._cache = cache
        self._layout = layout
        self._slots = self._tensor(layout.slots)
        origins: dict[int, int] = {}
        for source, target, length in layout.copies.tolist():
            for offset in range(length):  # A copy of a copy reads the original, so that all can be made at once.
                slot = source * BLOCK_SIZE + offset
                origins[target * BLOCK_SIZE + offset] = origins.get(slot, slot)
        self._targets, self._sources = self._tensor(np.array(list(origins.items()), np.int64).reshape(-1, 2).T)
        self._visits: dict[int, list[_Visits]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        slots = self._cache.tensor[layer]
        slots[self._slots] = torch.stack([key, value], 1).to(slots.dtype)
        slots[self._targets] = slots[self._sources]
        if scoring.window not in self._visits:
            self._visits[scoring.window] = list(self._plan(scoring.window))

        # A running softmax per query and head: the largest score, the sum of weights, and the weighted values.
        grouped = query.unflatten(1, (self._cache.shape.kv_heads, -1)).to(slots.dtype)
        largest = torch.full(grouped.shape[:-1], _MASKED, device=query.device)
        total, out = torch.zeros_like(largest), torch.zeros(grouped.shape, device=query.device)
        for visits in self._visits[scoring.window]:
            keys, values = slots.unflatten(0, (-1, BLOCK_SIZE))[visits.blocks].unbind(2)
            scores = torch.einsum("vqkgd,vskd->vqkgs", grouped[visits.queries], keys).float() * scoring.scale
            if scoring.softcap:
                scores = (scores / scoring.softcap).tanh() * scoring.softcap
            age = visits.newest[:, :, None, None, None] - torch.arange(BLOCK_SIZE, device=query.device)
            hidden = (age < 0) | (age >= scoring.window) if scoring.window else age < 0
            scores = scores.masked_fill(hidden, _MASKED)
            owners, peaks = visits.queries.flatten(), scores.amax(-1).flatten(0, 1)
            raised = largest.scatter_reduce(0, owners[:, None, None].expand_as(peaks), peaks, "amax")
            weights = (scores - raised[visits.queries][..., None]).exp().masked_fill(hidden, 0.0)
            mixed = torch.einsum("vqkgs,vskd->vqkgd", weights.to(values.dtype), values).float()
            shrink, largest = (largest - raised).exp(), raised
            total = (total * shrink).index_add(0, owners, weights.sum(-1).flatten(0, 1))
            out = (out * shrink[..., None]).index_add(0, owners, mixed.flatten(0, 1))
        return (out / total[..., None]).flatten(1, 2).to(query.dtype)

    def _plan(self, window: int) -> Iterator[_Visits]:
        layout, shape = self._layout, self._cache.shape
        starts = np.arange(layout.tables.shape[1]) * BLOCK_SIZE
        ages = layout.positions[:, None] - starts
        queries, columns = np.nonzero((ages >= 0) & (ages < window + BLOCK_SIZE - 1) if window else ages >= 0)
        blocks = layout.tables[layout.spans[queries], columns]
        order = np.argsort(blocks, kind="stable")
        queries, blocks, newest = queries[order], blocks[order], ages[queries, columns][order]
        _, firsts, counts = np.unique(blocks, return_index=True, return_counts=True)
        turns, sharers = np.arange(len(blocks)) - np.repeat(firsts, counts), np.repeat(counts, counts)
        for group, chosen in ((1, sharers == 1), (_GROUP, sharers > 1)):
            leaders = np.flatnonzero(chosen & (turns % group == 0))
            real = turns[leaders, None] + np.arange(group) < sharers[leaders, None]
            members = np.where(real, leaders[:, None] + np.arange(group), leaders[:, None])
            visit_size = max(2 * BLOCK_SIZE * shape.kv_heads, group * shape.heads) * max(shape.head_size, BLOCK_SIZE)
            stride = max(1, _WORKSPACE // visit_size)
            for start in range(0, len(leaders), stride):
                part = slice(start, start + stride)
                arrays = blocks[leaders[part]], queries[members[part]], np.where(real[part], newest[members[part]], -1)
                yield _Visits(*map(self._tensor, arrays))

    def _tensor(self, array: Integers) -> Tensor:
        return torch.from_numpy(array).to(self._cache.tensor.device)
