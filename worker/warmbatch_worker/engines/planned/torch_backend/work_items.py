"""Divides attention into work items: one block, with the queries that see it. So a shared block is read once."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.windows import Window

GROUP = 32  # The queries in a work item whose block several of them see.

Array = TypeVar("Array")


class WorkItems(NamedTuple, Generic[Array]):
    slots: Array  # [work items, BLOCK_SIZE]
    queries: Array  # [work items, 1 or GROUP]: indices among the tokens.
    newest: Array  # Shaped like `queries`: the last position that each one sees, from the block's start, or -1.
    oldest: Array  # Likewise, the first position that each one sees.


class BlockMap:
    """Lists which tokens attend to which block, in runs of up to `GROUP` tokens, the fullest run first."""

    def __init__(self, layout: StepLayout, window: Window) -> None:
        block_starts = np.arange(layout.tables.shape[1]) * BLOCK_SIZE
        oldest = window.oldest_seen(layout.positions)
        is_seen = (block_starts <= layout.horizons[:, None]) & (block_starts + BLOCK_SIZE > oldest[:, None])
        queries, columns = np.nonzero(is_seen)
        blocks = layout.tables[layout.spans[queries], columns]
        order = np.argsort(blocks, kind="stable")
        self._queries = queries[order]
        self._blocks = blocks[order]
        self._newest = (layout.horizons[queries] - block_starts[columns])[order]
        self._oldest = (oldest[queries] - block_starts[columns])[order]
        index_in_block = np.arange(len(order)) - np.searchsorted(self._blocks, self._blocks)
        starts = np.flatnonzero(index_in_block % GROUP == 0)
        sizes = np.diff(starts, append=len(order))
        fullest = np.argsort(-sizes, kind="stable")
        self._starts = starts[fullest]
        self._sizes = sizes[fullest]

    def work_items(self, copies: PendingCopies) -> tuple[WorkItems[Integers], WorkItems[Integers]]:
        """Return the work items of a single query, and those of a group."""
        groups = int((self._sizes > 1).sum())
        is_real = np.arange(GROUP) < self._sizes[:groups, None]
        members = self._starts[:groups, None] + np.arange(GROUP) * is_real
        is_single = np.ones(len(self._blocks), bool)
        is_single[members] = False
        singles = np.flatnonzero(is_single)[:, None]
        newest = np.where(is_real, self._newest[members], -1)
        return self._items(singles, self._newest[singles], copies), self._items(members, newest, copies)

    def _items(self, members: Integers, newest: Integers, copies: PendingCopies) -> WorkItems[Integers]:
        slots = copies.slots_of(self._blocks[members[:, 0]])
        return WorkItems(slots=slots, queries=self._queries[members], newest=newest, oldest=self._oldest[members])
