"""Divides attention into work items: one block, with the queries that see it. So a shared block is read once."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout

GROUP = 32  # The queries in a work item whose block several of them see.

Array = TypeVar("Array")


class WorkItems(NamedTuple, Generic[Array]):
    slots: Array  # [work items, BLOCK_SIZE]
    queries: Array  # [work items, 1 or GROUP]: indices among the tokens.
    newest: Array  # Shaped like `queries`: each one's position from the block's start, or -1 for padding.
    ahead: Array  # Shaped like `queries`: how many later positions each one sees.


class BlockMap:
    """Lists which tokens attend to which block, in runs of up to `GROUP` tokens, the fullest run first."""

    def __init__(self, layout: StepLayout, window: int) -> None:
        ages = layout.positions[:, None] - np.arange(layout.tables.shape[1]) * BLOCK_SIZE
        self._ahead = layout.horizons - layout.positions
        is_begun = ages >= -self._ahead[:, None]
        queries, columns = np.nonzero(is_begun & (ages < window + BLOCK_SIZE - 1) if window else is_begun)
        blocks = layout.tables[layout.spans[queries], columns]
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

    def work_items(self, copies: PendingCopies) -> tuple[WorkItems[Integers], WorkItems[Integers]]:
        """Return the work items of a single query, and those of a group."""
        groups = int((self._sizes > 1).sum())
        is_real = np.arange(GROUP) < self._sizes[:groups, None]
        members = self._starts[:groups, None] + np.arange(GROUP) * is_real
        is_single = np.ones(len(self._blocks), bool)
        is_single[members] = False
        singles = np.flatnonzero(is_single)[:, None]
        return (
            WorkItems(
                copies.slots_of(self._blocks[singles[:, 0]]),
                self._queries[singles],
                self._newest[singles],
                self._ahead[self._queries[singles]],
            ),
            WorkItems(
                copies.slots_of(self._blocks[members[:, 0]]),
                self._queries[members],
                np.where(is_real, self._newest[members], -1),
                np.where(is_real, self._ahead[self._queries[members]], 0),
            ),
        )
