"""One KV cache for all shapes, inside optimum-habana's own cache modules, which FP8 may wrap.

A layer's keys are one tensor of [tokens * heads + 1, head size], and so are its values. They are written by index, and
read through a view of [slots, heads, slot length, head size]. The last index takes the padding of prefill passes.
"""

from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.engines.padded.slots.shapes import DecodeShape
from warmbatch_worker.engines.planned.backend import CacheShape


class SlotCache:
    def __init__(self, attentions: list[Any], shape: CacheShape) -> None:
        """Take over the layers' cache modules. This comes before FP8, which then quantizes around our `update`."""
        self._attentions = attentions
        self._modules = [module for attention in attentions for module in (attention.k_cache, attention.v_cache)]
        self._heads = shape.kv_heads
        self._head_size = shape.head_size
        self.padding_index = 0
        self.decoding: DecodeShape | None = None  # The shape of the step that is running, or None in a prefill pass.
        for module in self._modules:
            module.update = self._update

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.padding_index = tokens * self._heads
        for attention in self._attentions:
            for module in (attention.k_cache, attention.v_cache):  # FP8's wrapper puts its own type in place of ours.
                module.allocate(0, dtype, device, (self.padding_index + 1, self._head_size))

    def clear(self) -> None:
        """Zero the cache in place, since graphs go on using its tensors. A mask would not hide a NaN in it."""
        for module in self._modules:
            module.cache.fill_(0)

    def first_index(self, slot: Any, slot_length: int) -> Any:
        """Return where a slot begins, or each slot of a tensor."""
        return slot * (self._heads * slot_length)

    def indices(self, first_head: Tensor, stride: Tensor | int) -> Tensor:
        """Return the indices of all heads, given the first head's as [rows, 1, tokens] and the distance to the next."""
        heads = torch.arange(self._heads, device=first_head.device)[:, None]
        return (first_head + heads * stride).flatten()

    def copy(self, source: Tensor, target: Tensor) -> None:
        for module in self._modules:
            module.cache.index_copy_(0, target, module.cache.index_select(0, source))

    def _update(self, cache: Tensor, new: Tensor, _dimension: int, indices: Tensor, _prompt_length: int) -> Tensor:
        """Store `new`, which is [rows, heads, tokens, head size], and return what its tokens may attend to."""
        cache.index_copy_(0, indices, new.reshape(-1, self._head_size))
        if self.decoding is None:
            return new
        slot_length, rows, bucket = self.decoding
        slots = cache[: self.first_index(rows, slot_length)].view(rows, self._heads, slot_length, self._head_size)
        return slots[:, :, :bucket]
