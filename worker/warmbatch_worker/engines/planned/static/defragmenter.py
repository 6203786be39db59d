"""Keeps the blocks that a decode pass reads in place at the front of the cache."""

import numpy as np

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers, slots_of_blocks


class Defragmenter:
    """Maps the scheduler's block numbers to places in the cache's tensors, so that a block can move unnoticed."""

    def __init__(self, block_count: int) -> None:
        self.places = np.arange(block_count)  # By block.
        self._blocks = np.arange(block_count)  # By place.
        self._last_used = np.zeros(block_count, np.int64)  # By block.
        self._clock = 0

    def slots(self, slots: Integers) -> Integers:
        """Return where those slots of the scheduler's blocks are now."""
        placed: Integers = self.places[slots // STATIC_BLOCK_SIZE] * STATIC_BLOCK_SIZE + slots % STATIC_BLOCK_SIZE
        return placed

    def mark_used(self, blocks: Integers) -> None:
        self._clock += 1
        self._last_used[blocks] = self._clock

    def move_to_front(self, blocks: Integers, front: int) -> Integers:
        """Give the blocks places among the first `front`, and return the copies to make: `[2, slots]`, targets first.

        Each trades places with the block there that has gone unused for longest, which may still hold a cached prompt.
        The two copies of a trade are neighbours, and must be made at once.
        """
        self.mark_used(blocks)
        arriving = blocks[self.places[blocks] >= front]
        if not len(arriving):
            return np.zeros((2, 0), np.int64)
        residents = self._blocks[:front]
        leaving = residents[np.argsort(self._last_used[residents], kind="stable")[: len(arriving)]]
        traders = np.stack([arriving, leaving], 1)
        old = self.places[traders]
        new = old[:, ::-1]
        self.places[traders] = new
        self._blocks[new] = traders
        return slots_of_blocks(np.stack([new, old]), STATIC_BLOCK_SIZE).reshape(2, -1)
