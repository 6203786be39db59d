"""A back end for any device that torch has, in which each step has its exact size."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.backend import AttentionParams, CacheShape, DeviceBackend
from warmbatch_worker.engines.planned.hf_model import HfModel, activations_of
from warmbatch_worker.engines.planned.images.inputs import TokenImages
from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Step
from warmbatch_worker.engines.planned.torch_backend.attention import (
    PagedCache,
    block_bytes,
    storage_dtype,
    work_item_bytes,
)
from warmbatch_worker.engines.planned.torch_backend.work_items import BlockMap, WorkItems
from warmbatch_worker.engines.planned.windows import LayerGroups, Window, layer_windows

_WORKSPACE = 2**28  # Bytes, for the work items that run at once.


class TorchBackend(DeviceBackend):
    groups: LayerGroups

    def __init__(self, model: Any, context: int, ranks: int = 1, fp8_cache: bool = False) -> None:
        self._activations = self._hidden = activations_of(model)
        self.groups = LayerGroups.of(layer_windows(model.config, context))
        self._shape = replace(CacheShape.of(model.config, ranks), layers=self.groups.size)  # That of a page.
        self._fp8_cache = fp8_cache
        self._model = HfModel(model, context, self._activations)
        page_bytes = block_bytes(self._shape, storage_dtype(self._activations.dtype, fp8_cache))
        self.block_bytes = page_bytes * self.groups.count
        self.sampler = DeviceSampler()
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._cache = PagedCache(self._shape, block_count * self.groups.count, self._activations, self._fp8_cache)

    def clear(self) -> None:
        self._cache.clear()

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        tokens = torch.tensor(step.tokens, device=self._activations.device)
        self._hidden = self._run_in_torch(step, tokens)[step.outputs]

    def _run_in_torch(self, step: Step, tokens: Tensor) -> Tensor:
        """Return the hidden states of all the step's tokens."""
        layout = StepLayout.of(step, BLOCK_SIZE)
        layouts = layout.by_group(step, self.groups.count, BLOCK_SIZE)
        copies = [PendingCopies(each, BLOCK_SIZE) for each in layouts]
        slots = [self._tensor(each.slots) for each in layouts]

        @cache
        def work_items_for(group: int, window: Window) -> list[WorkItems[Tensor]]:
            return list(self._work_items(BlockMap(layouts[group], window), copies[group]))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams) -> Tensor:
            group, tensor = self.groups.places[layer]
            self._cache.write(tensor, slots[group], key, value)
            work_items = work_items_for(group, self.groups.windows[layer])
            return self._cache.attend(tensor, query, work_items, attention_params)

        images = TokenImages.of(step, len(tokens))
        hidden = self._model.forward(
            tokens,
            self._tensor(layout.positions),
            self._tensor(layout.adapters),
            lambda layer: partial(attend, layer),
            images and images.to(tokens.device),
        )
        if step.copies:
            self._cache.copy(*self._tensor(np.concatenate([each.pairs() for each in copies], 1)))
        return hidden

    @torch.inference_mode()
    def logits(self, outputs: list[int]) -> Tensor:
        return self._model.logits(self._hidden[outputs])

    def prepare_swap(self, model: Any) -> Any:
        return self._model.prepare_swap(model)

    def swap_weights(self, weights: Any) -> None:
        self._model.swap_weights(weights)

    def _work_items(self, block_map: BlockMap, copies: PendingCopies) -> Iterator[WorkItems[Tensor]]:
        for work_items in block_map.work_items(copies):
            stride = max(
                1, _WORKSPACE // work_item_bytes(self._shape, self._activations.dtype, work_items.queries.shape[1])
            )
            for start in range(0, len(work_items.slots), stride):
                yield WorkItems(*(self._tensor(array[start : start + stride]) for array in work_items))

    def _tensor(self, array: Integers) -> Tensor:
        return torch.from_numpy(array).to(self._activations.device)
