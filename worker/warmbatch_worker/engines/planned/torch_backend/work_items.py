"""Divides attention into work items: one block, with the queries that see it. So a shared block is read once."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers, StepLayout

GROUP = 32  # The queries in a work item whose block several of them see.

Array = TypeVar("Array")


class WorkItems(NamedTuple, Generic[Array]):
    slots: Array  # [work items, BLOCK_SIZE]
    queries: Array  # [work items, 1 or GROUP]: indices among the tokens.
    newest: Array  # Shaped like `queries`: each one's position from the block's start, or -1 for padding.


class PendingCopies:
    """A step's block copies, which are made after it. Until then, attention reads the slots of the original."""

    def __init__(self, layout: StepLayout) -> None:
        origins: dict[int, Integers] = {}
        for source, target, length in layout.copies.tolist():
            origins[target] = _own_slots(np.array(target))
            origins[target][:length] = origins.get(source, _own_slots(np.array(source)))[:length]
        self._blocks = np.array(sorted(origins), np.int64)
        self._origins = np.array([origins[block] for block in sorted(origins)], np.int64).reshape(-1, BLOCK_SIZE)

    def slots_of(self, blocks: Integers) -> Integers:
        slots = _own_slots(blocks)
        is_copy = np.isin(blocks, self._blocks)
        slots[is_copy] = self._origins[np.searchsorted(self._blocks, blocks[is_copy])]
        return slots

    def pairs(self) -> Integers:
        """Return `[2, slots]`: the target slots, and their sources."""
        both = np.stack([_own_slots(self._blocks), self._origins])
        pairs: Integers = both[:, both[0] != both[1]]
        return pairs


class BlockMap:
    """Lists which tokens attend to which block, in runs of up to `GROUP` tokens, the fullest run first."""

    def __init__(self, layout: StepLayout, tokens: slice, window: int = 0) -> None:
        ages = layout.positions[tokens, None] - np.arange(layout.tables.shape[1]) * BLOCK_SIZE
        queries, columns = np.nonzero((ages >= 0) & (ages < window + BLOCK_SIZE - 1) if window else ages >= 0)
        blocks = layout.tables[layout.spans[tokens][queries], columns]
        order = np.argsort(blocks, kind="stable")
        self._queries = queries[order]
        self._blocks = blocks[order]
        self._newest = ages[queries, columns][order]
        index_in_block = np.arange(len(order)) - np.searchsorted(self._blocks, self._blocks)
        starts = np.flatnonzero(index_in_block % GROUP == 0)
        sizes = np.diff(starts, append=len(order))
        fullest = np.argsort(-sizes, kind="stable")
        self._starts = starts[fullest]
        self._sizes = sizes[fullest]
        self._left: list[int] = [len(order), *(len(order) - self._sizes.cumsum()).tolist()]

    @property
    def shared_runs(self) -> int:
        return int((self._sizes > 1).sum())

    def singles_left(self, groups: int) -> int:
        """Return how many single work items remain when that many of the fullest runs are a work item each."""
        return self._left[min(groups, len(self._sizes))]

    def work_items(self, groups: int, copies: PendingCopies) -> tuple[WorkItems[Integers], WorkItems[Integers]]:
        """Return the single work items, and one work item for each of the `groups` fullest runs."""
        is_real = np.arange(GROUP) < self._sizes[:groups, None]
        members = self._starts[:groups, None] + np.arange(GROUP) * is_real
        is_single = np.ones(len(self._blocks), bool)
        is_single[members] = False
        singles = np.flatnonzero(is_single)[:, None]
        return (
            WorkItems(copies.slots_of(self._blocks[singles[:, 0]]), self._queries[singles], self._newest[singles]),
            WorkItems(
                copies.slots_of(self._blocks[members[:, 0]]),
                self._queries[members],
                np.where(is_real, self._newest[members], -1),
            ),
        )


def _own_slots(blocks: Integers) -> Integers:
    return blocks[..., None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)
