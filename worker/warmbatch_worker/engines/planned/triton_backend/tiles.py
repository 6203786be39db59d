"""Divides a step's attention into tiles. A tile is a few tokens that go through their keys together.

The wide tiles run first. They hold neighbours in the prefix tree, and read a block once for all of them. A prefill
ends there. A decoding token leaves them where it parts from its neighbours, and goes on alone in a narrow tile.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from warmbatch_worker.engines.planned.layout import Integers, StepLayout
from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Span

# A tile's blocks are read one after the other. So a span with this many times more than it shares starts a new tile.
_LONG_BRANCH = 8

Column = TypeVar("Column")


class Run(NamedTuple):
    """Consecutive positions, whose keys some neighbouring members of a tile attend to."""

    table: int  # Where their block table begins, in the flat tables.
    start: int
    stop: int
    first_member: int  # Counted within the tile.
    end_member: int
    earliest: int  # The lowest position of those members, for a sliding window.


class Tile(NamedTuple):
    first_member: int
    end_member: int
    first_run: int
    end_run: int


class TilePlan(NamedTuple):
    wide: Integers  # Each row is a `Tile`.
    narrow: Integers
    runs: Integers  # Each row is a `Run`. A member meets its runs in the order of their positions.
    members: Integers  # The step's tokens, in the order of a walk through the prefix tree.
    handed_over: Integers  # The tokens that are in a tile of each kind.


class _Pieces(NamedTuple, Generic[Column]):
    """A piece is the tokens of one span that are in one tile. Each field has a value for every piece."""

    first_member: Column
    length: Column
    position: Column  # That of its first token.
    table: Column
    shared: Column  # How many positions it has in the same blocks as the piece before it; 0 for a tile's first.
    is_decoding: Column


def plan_tiles(spans: list[Span], layout: StepLayout, tile_tokens: int) -> TilePlan:
    """Plan the spans' attention. `tile_tokens` is the most that a wide tile holds."""
    members, pieces = _cut(spans, layout, tile_tokens)
    wide, wide_runs = _wide_tiles(pieces)
    decoding = np.flatnonzero(pieces.is_decoding)
    member = pieces.first_member[decoding]
    position = pieces.position[decoding]
    start = np.maximum(pieces.shared, np.append(pieces.shared[1:], 0))[decoding]
    run = len(wide_runs) + np.arange(len(decoding))
    zero = np.zeros_like(run)
    narrow = np.stack([member, member + 1, run, run + 1], 1)
    narrow_runs = np.stack([pieces.table[decoding], start, position + 1, zero, zero + 1, position], 1)
    runs = np.concatenate([wide_runs, narrow_runs])
    return TilePlan(
        wide=_longest_first(wide, runs),
        narrow=_longest_first(narrow, runs),
        runs=runs,
        members=members,
        handed_over=members[member[start > 0]],
    )


def _cut(spans: list[Span], layout: StepLayout, tile_tokens: int) -> tuple[Integers, _Pieces[Integers]]:
    """Put the tokens into the order of the tree, and cut them into tiles."""
    order = np.array(sorted(range(len(spans)), key=lambda number: spans[number].blocks))
    members = np.argsort(np.argsort(order)[layout.spans], kind="stable")
    lengths = np.bincount(layout.spans)[order]
    span_starts = lengths.cumsum() - lengths
    blocks = layout.positions[members[span_starts + lengths - 1]] // BLOCK_SIZE + 1
    is_common = np.logical_and.accumulate(layout.tables[order[1:]] == layout.tables[order[:-1]], axis=1)
    common = np.minimum(is_common.sum(1), np.minimum(blocks[1:], blocks[:-1]))
    shared = np.append(0, common)
    # A span begins a new tile if it shares little, and a tile also ends when it is full.
    wide_blocks = np.where(lengths == 1, np.append(common, 0), blocks)
    branch_starts = np.maximum.accumulate(span_starts * (shared * _LONG_BRANCH <= wide_blocks))
    begins_tile = (np.arange(len(members)) - branch_starts.repeat(lengths)) % tile_tokens == 0
    starts = np.union1d(span_starts, np.flatnonzero(begins_tile))
    span = np.searchsorted(span_starts, starts, side="right") - 1
    return members, _Pieces(
        first_member=starts,
        length=np.diff(starts, append=len(members)),
        position=layout.positions[members[starts]],
        table=order[span] * layout.tables.shape[1],
        shared=np.where(begins_tile[starts], 0, shared[span] * BLOCK_SIZE),
        is_decoding=lengths[span] == 1,
    )


def _wide_tiles(arrays: _Pieces[Integers]) -> tuple[Integers, Integers]:
    """Return the wide tiles and their runs."""
    pieces = _Pieces(*(column.tolist() for column in arrays))
    stops = (arrays.position + arrays.length).tolist()
    bounds = [*pieces.first_member, pieces.first_member[-1] + pieces.length[-1]]
    tiles: list[Tile] = []
    runs: list[Run] = []

    def branches(begin: int, end: int, shared: int) -> list[tuple[int, int]]:
        """Return the subtrees that part at a position, except those that are a single decoding token."""
        firsts = [begin, *(at for at in range(begin + 1, end) if pieces.shared[at] == shared), end]
        return [(first, last) for first, last in pairwise(firsts) if last - first > 1 or not pieces.is_decoding[first]]

    def walk(begin: int, end: int, start: int, base: int) -> None:
        """Add the runs of a subtree, whose pieces share all positions before `start`."""
        stop = max(stops[begin:end])
        shared = min(pieces.shared[begin + 1 : end], default=stop)
        if (stop := min(stop, shared)) > start:
            earliest = min(pieces.position[begin:end])
            runs.append(Run(pieces.table[begin], start, stop, bounds[begin] - base, bounds[end] - base, earliest))
        if end - begin > 1:
            for first, last in branches(begin, end, shared):
                walk(first, last, shared, base)

    for begin, end in branches(0, len(stops), shared=0):
        first_run = len(runs)
        walk(begin, end, start=0, base=bounds[begin])
        tiles.append(Tile(bounds[begin], bounds[end], first_run, len(runs)))
    return _as_rows(tiles, Tile._fields), _as_rows(runs, Run._fields)


def _as_rows(records: Sequence[tuple[int, ...]], fields: tuple[str, ...]) -> Integers:
    return np.array(records, np.int64).reshape(-1, len(fields))


def _longest_first(tiles: Integers, runs: Integers) -> Integers:
    """Sort tiles by their keys, so that the card's processors end at about the same time."""
    _, starts, stops, *_ = runs.T
    *_, first_runs, end_runs = tiles.T
    keys_before = np.append(0, np.cumsum(stops - starts))
    return tiles[np.argsort(keys_before[first_runs] - keys_before[end_runs], kind="stable")]
