"""A back end for any device that torch has, in which each step has its exact size."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import Backend, CacheShape, Scoring, finite
from warmbatch_worker.engines.planned.hf_model import StockModel, activations_of
from warmbatch_worker.engines.planned.layout import Integers, Layout
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.torch_backend.attention import PagedCache, block_bytes, held_as, visit_bytes
from warmbatch_worker.engines.planned.torch_backend.sampling import draw_with_torch
from warmbatch_worker.engines.planned.torch_backend.work_items import Copies, Sightings, Visits
from warmbatch_worker.engines.sampler import Draw

_WORKSPACE = 2**28  # Bytes, for the visits that are made at once.


class PortableBackend(Backend):
    def __init__(self, model: Any, context: int, ranks: int = 1, fp8_cache: bool = False) -> None:
        self._like = self._hidden = activations_of(model)
        self._shape, self._fp8_cache = CacheShape.of(model.config, ranks), fp8_cache
        self._model = StockModel(model, context, self._like)
        self.block_bytes = block_bytes(self._shape, held_as(self._like.dtype, fp8_cache))
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._cache = PagedCache(self._shape, block_count, self._like, self._fp8_cache)

    def clear(self) -> None:
        self._cache.clear()

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        layout = Layout.of(step)
        copies, slots = Copies(layout), self._tensor(layout.slots)
        visits_for = cache(lambda window: list(self._visits(Sightings(layout, slice(None), window), copies)))

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            self._cache.write(layer, slots, key, value)
            return self._cache.attend(layer, query, visits_for(scoring.window), scoring)

        tokens = torch.tensor(step.tokens, device=self._like.device)
        hidden = self._model.forward(tokens, self._tensor(layout.positions), self._tensor(layout.adapters), attend)
        if step.copies:
            self._cache.copy(*self._tensor(copies.pairs()))
        self._hidden = finite(hidden[step.outputs])

    @torch.inference_mode()
    def logits(self, outputs: list[int]) -> Tensor:
        return self._model.logits(self._hidden[outputs])

    def ready_to_exchange(self, model: Any) -> Any:
        return self._model.ready_to_exchange(model)

    def exchange(self, weights: Any) -> None:
        self._model.exchange(weights)

    def draw(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return draw_with_torch(logits, draws)

    def _visits(self, sightings: Sightings, copies: Copies) -> Iterator[Visits[Tensor]]:
        for visits in sightings.visits(sightings.shared_runs, copies):
            stride = max(1, _WORKSPACE // visit_bytes(self._shape, self._like.dtype, visits.queries.shape[1]))
            for start in range(0, len(visits.slots), stride):
                yield Visits(*(self._tensor(array[start : start + stride]) for array in visits))

    def _tensor(self, array: Integers) -> Tensor:
        return torch.from_numpy(array).to(self._like.device)
