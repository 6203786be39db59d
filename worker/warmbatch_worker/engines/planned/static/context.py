"""Works out which cached blocks the tokens of a pass attend to together, and which token sees which slot.

The sequences of a pass are paths in a prefix tree. Ranked in the order of a walk through that tree, those that see any
one slot have consecutive ranks. So two numbers for each slot stand for a whole column of the attention mask.
"""

from typing import NamedTuple

import numpy as np

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers


class Segment(NamedTuple):
    """Consecutive positions of a sequence that are read from one block."""

    start: int
    block: int
    stop: int


SequencePath = tuple[Segment, ...]


class PassContext(NamedTuple):
    """A key is described by three numbers: the first and last rank that see it, and its position.

    Ranks start at 1, so zeros describe a key that nobody sees.
    """

    ranks: Integers  # [paths]
    blocks: Integers
    cached_keys: Integers  # [3, blocks * STATIC_BLOCK_SIZE]
    new_keys: Integers  # [3, new slots]


def context_of(paths: list[SequencePath], new_slots: Integers) -> PassContext:
    """Return the context of those paths. `new_slots` are written by the pass, which has their keys at hand."""
    rank_of = {path: rank for rank, path in enumerate(sorted(set(paths)), 1)}
    readers: dict[Segment, list[int]] = {}
    for path, rank in rank_of.items():
        for segment in path:
            readers.setdefault(segment, []).append(rank)

    blocks = np.array(sorted({segment.block for segment in readers}), np.int64)
    index_of = {block: index for index, block in enumerate(blocks.tolist())}
    keys = np.zeros((3, len(blocks), STATIC_BLOCK_SIZE), np.int64)
    keys[0] = len(rank_of) + 1
    for (start, block, stop), ranks in readers.items():
        offset = start % STATIC_BLOCK_SIZE
        first, last, positions = keys[:, index_of[block], offset : offset + stop - start]
        np.minimum(first, ranks[0], out=first)
        np.maximum(last, ranks[-1], out=last)
        positions[:] = np.arange(start, stop)

    # A draft model computes a shared prefix once for each row, so a slot may be written twice. It is one key.
    slots, first_writers = np.unique(new_slots, return_index=True)
    indices = np.searchsorted(blocks, slots // STATIC_BLOCK_SIZE)
    new_keys = np.zeros((3, len(new_slots)), np.int64)
    new_keys[:, first_writers] = keys[:, indices, slots % STATIC_BLOCK_SIZE]
    keys[:, indices, slots % STATIC_BLOCK_SIZE] = 0
    is_seen = keys[1].any(1)
    return PassContext(
        ranks=np.array([rank_of[path] for path in paths], np.int64),
        blocks=blocks[is_seen],
        cached_keys=keys[:, is_seen].reshape(3, -1),
        new_keys=new_keys,
    )
