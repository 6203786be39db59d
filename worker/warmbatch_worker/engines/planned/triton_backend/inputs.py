"""A step as one tensor of integers, which is uploaded whole. Each part has a fixed place, for the sake of graphs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Step
from warmbatch_worker.engines.planned.triton_backend.tiles import Run, Tile, plan_tiles
from warmbatch_worker.engines.transfers import staged

_ALIGNMENT = 4  # Integers. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.


class StepParts(NamedTuple):
    """Views of the tensor. A list of varying length begins with that length."""

    # For each token. All are zero for padding.
    tokens: Tensor
    positions: Tensor
    adapters: Tensor
    slots: Tensor  # One more than the slot that gets its key and value.
    is_handed_over: Tensor

    outputs: Tensor
    copies: Tensor  # A list of slots: a target and its source in turn.
    wide_tiles: Tensor  # A list.
    narrow_tiles: Tensor  # A list.
    runs: Tensor
    members: Tensor
    tables: Tensor  # It is last, because most of it is rarely used.


class StepInputs:
    def __init__(
        self, *, tokens: int, rows: int, context: int, tile_tokens: int, device: torch.device, groups: int = 1
    ) -> None:
        """`tokens` and `rows` are the most that a step may have. `groups` is the number of groups of layers."""
        self._tile_tokens = tile_tokens
        spans = max(rows, -(-tokens // context))  # The step that measures the memory fills all tokens.
        wide_tiles = spans + tokens // tile_tokens
        self._tensor_size = 0
        common = {
            **dict.fromkeys(("tokens", "positions", "adapters", "is_handed_over", "outputs", "members"), tokens),
            "wide_tiles": 1 + wide_tiles * len(Tile._fields),
            "narrow_tiles": 1 + spans * len(Tile._fields),
        }
        # These name a group's pages, or its share of the tables. All groups have the same tiles, which go by blocks.
        own = {
            "slots": tokens,
            "copies": 1 + 2 * rows * BLOCK_SIZE,
            "runs": 2 * (spans + wide_tiles) * len(Run._fields),
        }
        self._common_places = self._reserve(common)
        self._group_places = [self._reserve(own) for _ in range(groups)]
        self._common_places |= self._reserve({"tables": groups * spans * (context // BLOCK_SIZE + 1)})
        self._tensor = torch.zeros(self._tensor_size, dtype=torch.int32, device=device)
        self.by_group = [
            StepParts(**{name: self._tensor[place] for name, place in (self._common_places | places).items()})
            for places in self._group_places
        ]
        self.parts = self.by_group[0]

    def clear(self) -> None:
        """Leave a step that has only padding."""
        self._tensor.zero_()

    def upload(self, step: Step) -> None:
        layout = StepLayout.of(step, BLOCK_SIZE)
        layouts = layout.by_group(step, len(self.by_group), BLOCK_SIZE)
        plan = plan_tiles(step.spans, layout, self._tile_tokens)
        is_handed_over = np.zeros(len(step.tokens), np.int32)
        is_handed_over[plan.handed_over] = 1
        tables_start = self._common_places["tables"].start
        packed = np.zeros(tables_start + len(layouts) * layout.tables.size, np.int32)
        common = {
            "tokens": step.tokens,
            "positions": layout.positions,
            "adapters": layout.adapters,
            "is_handed_over": is_handed_over,
            "outputs": step.outputs,
            "wide_tiles": np.append(len(plan.wide), plan.wide),
            "narrow_tiles": np.append(len(plan.narrow), plan.narrow),
            "members": plan.members,
        }
        _fill(packed, self._common_places, common)
        for group, (places, paged) in enumerate(zip(self._group_places, layouts, strict=True)):
            offset = group * layout.tables.size
            packed[tables_start + offset :][: layout.tables.size] = paged.tables.ravel()
            _fill(packed, places, _parts_of_group(paged, plan.runs, offset))
        self._tensor[: len(packed)].copy_(staged(packed, self._tensor.device), non_blocking=True)

    def _reserve(self, sizes: dict[str, int]) -> dict[str, slice]:
        """Return the places of further parts of the tensor."""
        places = {}
        for name, size in sizes.items():
            places[name] = slice(self._tensor_size, self._tensor_size + size)
            self._tensor_size += size + -size % _ALIGNMENT
        return places


def _parts_of_group(layout: StepLayout, runs: Integers, tables_offset: int) -> dict[str, Integers]:
    copies = PendingCopies(layout, BLOCK_SIZE).pairs().T.ravel() if len(layout.copies) else np.zeros(0, np.int64)
    runs = runs.copy()
    runs[:, Run._fields.index("table")] += tables_offset
    return {"slots": layout.slots + 1, "copies": np.append(len(copies) // 2, copies), "runs": runs.ravel()}


def _fill(packed: NDArray[np.int32], places: dict[str, slice], values: dict[str, Any]) -> None:
    for name, part in values.items():
        packed[places[name]][: len(part)] = part
