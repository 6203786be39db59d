"""A step as one tensor of integers, which is uploaded whole. Each part has a fixed place, for the sake of graphs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.triton_backend.tiles import Run, Tile, plan_tiles
from warmbatch_worker.engines.transfers import staged

_ALIGNMENT = 4  # Integers. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_PAGED_PARTS = ("slots", "copies", "tables")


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
        sizes = {
            **dict.fromkeys(("tokens", "positions", "adapters", "slots", "is_handed_over", "outputs"), tokens),
            "copies": 1 + 2 * rows * BLOCK_SIZE,
            "wide_tiles": 1 + wide_tiles * len(Tile._fields),
            "narrow_tiles": 1 + spans * len(Tile._fields),
            "runs": 2 * (spans + wide_tiles) * len(Run._fields),
            "members": tokens,
            "tables": spans * (context // BLOCK_SIZE + 1),
        }
        self._places: dict[str, slice] = {}
        start = 0
        for name, size in sizes.items():
            self._places[name] = slice(start, start + size)
            start += size + -size % _ALIGNMENT
        self._tensor = torch.zeros(start, dtype=torch.int32, device=device)
        self.parts = StepParts(**{name: self._tensor[place] for name, place in self._places.items()})
        # Each further group of layers has a line in these. All groups share the tiles, which go by the blocks.
        self._further = {
            name: self._tensor.new_zeros(groups - 1, sizes[name] + -sizes[name] % _ALIGNMENT) for name in _PAGED_PARTS
        }
        lines = zip(*self._further.values(), strict=True)
        self.by_group = [
            self.parts,
            *(self.parts._replace(slots=slots, copies=copies, tables=tables) for slots, copies, tables in lines),
        ]

    def clear(self) -> None:
        """Leave a step that has only padding."""
        for tensor in (self._tensor, *self._further.values()):
            tensor.zero_()

    def upload(self, step: Step) -> None:
        layout = StepLayout.of(step, BLOCK_SIZE)
        plan = plan_tiles(step.spans, layout, self._tile_tokens)
        first, *further = map(self._paged_parts, layout.by_group(step, len(self.by_group), BLOCK_SIZE))
        is_handed_over = np.zeros(len(step.tokens), np.int32)
        is_handed_over[plan.handed_over] = 1
        values = {
            "tokens": step.tokens,
            "positions": layout.positions,
            "adapters": layout.adapters,
            "is_handed_over": is_handed_over,
            "outputs": step.outputs,
            "wide_tiles": np.append(len(plan.wide), plan.wide),
            "narrow_tiles": np.append(len(plan.narrow), plan.narrow),
            "runs": plan.runs.ravel(),
            "members": plan.members,
            **first,
        }
        packed = np.zeros(self._places["tables"].start + layout.tables.size, np.int32)
        for name, part in values.items():
            packed[self._places[name]][: len(part)] = part  # type: ignore[arg-type]
        self._tensor[: len(packed)].copy_(staged(packed, self._tensor.device), non_blocking=True)
        if further:
            for name, tensor in self._further.items():
                lines = np.array([parts[name] for parts in further], np.int32)
                tensor[:, : lines.shape[1]].copy_(staged(lines, tensor.device), non_blocking=True)

    def _paged_parts(self, layout: StepLayout) -> dict[str, Integers]:
        """Return the parts that name one group's pages."""
        slots = np.zeros(len(self.parts.slots), np.int64)
        slots[: len(layout.slots)] = layout.slots + 1
        copies = PendingCopies(layout, BLOCK_SIZE).pairs().T.ravel() if len(layout.copies) else np.zeros(0, np.int64)
        return {"slots": slots, "copies": np.append(len(copies) // 2, copies), "tables": layout.tables.ravel()}
