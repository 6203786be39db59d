"""Measures how large each layer's queries, keys and values get."""

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import Attend, AttentionParams


class RangeMeter:
    def __init__(self) -> None:
        self._largest: dict[int, Tensor] = {}

    def __call__(self, layer: int, attend: Attend) -> Attend:
        """Return a layer's attention, changed to measure what it is given."""

        def measuring(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            largest = torch.stack([states.abs().amax().float() for states in (query, key, value)])
            self._largest[layer] = torch.maximum(self._largest.get(layer, largest), largest)
            return attend(query, key, value, params)

        return measuring

    def ranges(self) -> Tensor:
        """Return `[layers, 3]` on the host: the largest magnitude of a query, of a key and of a value."""
        return torch.stack([self._largest[layer] for layer in sorted(self._largest)]).cpu()
