"""The KV cache and attention over it. No shape here depends on a tensor's values, and nothing is read back."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.torch_backend.work_items import WorkItems

_MASKED = -1e30  # Finite, so that a query with nothing to see in a block gives no NaN.
_LARGEST_FP8 = torch.finfo(torch.float8_e4m3fn).max


def storage_dtype(dtype: torch.dtype, is_fp8: bool) -> torch.dtype:
    """Return the type of the cache's tensors. Torch cannot index FP8 everywhere, so that is held as bytes."""
    return torch.uint8 if is_fp8 else dtype


def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
    return shape.layers * BLOCK_SIZE * 2 * shape.kv_heads * shape.head_size * dtype.itemsize


def work_item_bytes(shape: CacheShape, dtype: torch.dtype, queries: int) -> int:
    """Estimate the working memory of a work item: its keys and values twice over, its scores, and its results."""
    return (
        2 * block_bytes(shape, dtype) // shape.layers
        + queries * shape.heads * (3 * BLOCK_SIZE + 2 * shape.head_size) * 4
    )


class PagedCache:
    def __init__(self, shape: CacheShape, block_count: int, like: Tensor, is_fp8: bool = False) -> None:
        self._kv_heads = shape.kv_heads
        self._dtype = like.dtype
        self._is_fp8 = is_fp8
        # Zeros, because masked slots are cancelled by multiplying with zero.
        size = block_count * BLOCK_SIZE, 2, shape.kv_heads, shape.head_size
        self.layers = [like.new_zeros(size, dtype=storage_dtype(like.dtype, is_fp8)) for _ in range(shape.layers)]

    def clear(self) -> None:
        for layer in self.layers:
            layer.zero_()

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        both = torch.stack([key, value], 1).to(self._dtype)
        if self._is_fp8:  # Beyond its range the cast gives NaN.
            both = both.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn).view(torch.uint8)
        self.layers[layer].index_copy_(0, slots, both)

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        for layer in self.layers:
            layer.index_copy_(0, targets, layer.index_select(0, sources))

    def attend(
        self, layer: int, query: Tensor, parts: Iterable[WorkItems[Tensor]], attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention's output for each query. A query that is in no work item gets NaN."""
        cached = self.layers[layer]
        grouped = query.unflatten(1, (self._kv_heads, -1)).to(self._dtype)
        # A running softmax per query and head: the largest score, the sum of weights, and the weighted values.
        largest = torch.full(grouped.shape[:-1], _MASKED, device=query.device)
        total = torch.zeros_like(largest)
        out = torch.zeros(grouped.shape, device=query.device)
        for work_items in parts:
            seen = _rows(cached, work_items.slots)
            keys, values = (seen.view(torch.float8_e4m3fn).to(self._dtype) if self._is_fp8 else seen).unbind(2)
            scores = (
                torch.einsum("vqkgd,vskd->vqkgs", _rows(grouped, work_items.queries), keys).float()
                * attention_params.scale
            )
            if attention_params.softcap:
                scores = (scores / attention_params.softcap).tanh() * attention_params.softcap
            offsets = torch.arange(BLOCK_SIZE, device=query.device)
            hidden = (offsets > work_items.newest[..., None]) | (offsets < work_items.oldest[..., None])
            hidden = hidden[:, :, None, None]
            scores = scores.masked_fill(hidden, _MASKED)
            owners = work_items.queries.flatten()
            peaks = scores.amax(-1).flatten(0, 1)
            raised = largest.scatter_reduce(0, owners[:, None, None].expand_as(peaks), peaks, "amax")
            weights = (scores - _rows(raised, work_items.queries)[..., None]).exp().masked_fill(hidden, 0.0)
            mixed = torch.einsum("vqkgs,vskd->vqkgd", weights.to(values.dtype), values).float()
            shrink = (largest - raised).exp()
            largest = raised
            total = (total * shrink).index_add(0, owners, weights.sum(-1).flatten(0, 1))
            out = (out * shrink[..., None]).index_add(0, owners, mixed.flatten(0, 1))
        if attention_params.sinks is not None:
            total = total + (attention_params.sinks.view(self._kv_heads, -1) - largest).exp()
        return (out / total[..., None]).flatten(1, 2).to(query.dtype)


def _rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])
