"""One pass through the model: its integers packed on the host, and the graph that unpacks and runs them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, AttentionParams
from warmbatch_worker.engines.planned.hf_model import HfModel
from warmbatch_worker.engines.planned.layout import Integers, StepLayout
from warmbatch_worker.engines.planned.static.buckets import Pass, PassShape
from warmbatch_worker.engines.planned.torch_backend.attention import PagedCache
from warmbatch_worker.engines.planned.torch_backend.work_items import GROUP, PendingCopies, WorkItems

_PER_TOKEN = 5


def packed_size(shape: PassShape) -> int:
    return sum(_sizes(*shape))


def pack(model_pass: Pass, tokens: Integers, layout: StepLayout, copies: PendingCopies) -> NDArray[np.int32]:
    """Return all the integers of a pass in one array.

    Padding repeats the first token. So it is finite, writes what that token writes, and misleads no calibration.
    """
    shape = model_pass.shape
    own = np.arange(model_pass.tokens.start, model_pass.tokens.stop)
    places = np.full(shape.tokens, model_pass.tokens.start)
    places[: len(own)] = own
    parts = [places, tokens[places], layout.positions[places], layout.slots[places], layout.adapters[places]]
    singles, groups = model_pass.block_map.work_items(shape.groups, copies)
    for work_items, count in ((singles, shape.singles), (groups, shape.groups)):
        for array, filler in zip(work_items, (0, 0, -1), strict=True):
            parts += [array.ravel(), np.full((count - len(array)) * array.shape[1], filler)]
    return np.concatenate(parts, dtype=np.int32)


class PassModule(torch.nn.Module):
    """Runs one pass, and writes each token's hidden state to its row of `hidden`."""

    def __init__(self, model: HfModel, cache: PagedCache, hidden: Tensor) -> None:
        super().__init__()
        self._model = model
        self._cache = cache
        self._hidden = hidden

    def forward(self, packed: Tensor, length: int, singles: int, groups: int) -> Tensor:
        per_token, *arrays = packed.long().split(_sizes(length, singles, groups))
        places, tokens, positions, slots, adapters = per_token.view(_PER_TOKEN, length).unbind()
        parts = [
            WorkItems(*[array.view(count, -1) for array in own])
            for own, count in ((arrays[:3], singles), (arrays[3:], groups))
            if count
        ]
        originals = places - places[:1]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams) -> Tensor:
            self._cache.write(layer, slots, key, value)
            return self._cache.attend(layer, query, parts, attention_params).index_select(0, originals)

        hidden = self._model.forward(tokens, positions, adapters, attend)
        self._hidden.index_copy_(0, places, hidden.to(self._hidden.dtype))
        return hidden


def _sizes(tokens: int, singles: int, groups: int) -> list[int]:
    """Return the length of each packed array: the tokens' own, and the three of each kind of work item."""
    of_singles = [singles * BLOCK_SIZE, singles, singles]
    of_groups = [groups * BLOCK_SIZE, groups * GROUP, groups * GROUP]
    return [_PER_TOKEN * tokens, *of_singles, *of_groups]
