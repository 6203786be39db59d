"""Divides a step's attention into tiles. A tile is a few tokens that go through their keys together.

The wide tiles run first. They hold neighbours in the prefix tree, and read a block once for all of them. A prefill
ends there. A decoding token leaves them where it parts from its neighbours, and goes on alone in a narrow tile.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers
from warmbatch_worker.engines.planned.step import Span

# A tile's blocks are read one after the other. So a span with this many times more than it shares starts a new tile.
_LONG_BRANCH = 8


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


@dataclass
class TilePlan:
    wide: list[Tile] = field(default_factory=list)
    narrow: list[Tile] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)  # A member meets its runs in the order of their positions.
    members: list[int] = field(default_factory=list)  # Indices into the step's tokens.
    handed_over: list[int] = field(default_factory=list)  # The tokens that are in a tile of each kind.


class _Piece(NamedTuple):
    """The tokens of one span that are in one tile."""

    token: int  # The first one's index in the step.
    position: int
    length: int
    table: int
    shared: int  # How many blocks it shares with the piece before it.
    is_decoding: bool


def plan_tiles(spans: list[Span], tables: Integers, tile_tokens: int) -> TilePlan:
    """Plan the spans' attention. `tables` has their blocks, and `tile_tokens` is the most that a wide tile holds."""
    planner = _Planner()
    for pieces in _cut(spans, tables, tile_tokens):
        planner.add(pieces)
    plan = planner.plan
    for tiles in (plan.wide, plan.narrow):  # With the longest first, the card's processors end at about the same time.
        tiles.sort(key=lambda tile: plan.runs[tile.first_run].start - plan.runs[tile.end_run - 1].stop)
    return plan


def _cut(spans: list[Span], tables: Integers, tile_tokens: int) -> list[list[_Piece]]:
    """Return each tile's pieces, in the order of a walk through the prefix tree."""
    order = sorted(range(len(spans)), key=lambda number: spans[number].blocks)
    first_tokens = np.cumsum([0] + [span.length for span in spans]).tolist()
    seen = np.array([-(-(spans[number].start + spans[number].length) // BLOCK_SIZE) for number in order])
    is_common = np.logical_and.accumulate(tables[order[1:]] == tables[order[:-1]], axis=1)
    common = [0, *np.minimum(is_common.sum(1), np.minimum(seen[1:], seen[:-1])).tolist(), 0]
    tiles: list[list[_Piece]] = []
    room = 0
    for number, blocks, (shared, shared_with_next) in zip(order, seen.tolist(), pairwise(common), strict=True):
        span = spans[number]
        is_decoding = span.length == 1
        if shared * _LONG_BRANCH <= (shared_with_next if is_decoding else blocks):
            room = 0
        done = 0
        while done < span.length:
            if not room:
                tiles.append([])
                room = tile_tokens
            length = min(room, span.length - done)
            table = number * tables.shape[1]
            tiles[-1].append(_Piece(first_tokens[number] + done, span.start + done, length, table, shared, is_decoding))
            done += length
            room -= length
    return tiles


class _Planner:
    def __init__(self) -> None:
        self.plan = TilePlan()
        self._alone: list[tuple[_Piece, int]] = []  # The tile's decoding tokens, each with its first own position.

    def add(self, pieces: list[_Piece]) -> None:
        plan = self.plan
        first_run = len(plan.runs)
        self._walk(pieces, start=0, first_member=0)
        if len(plan.runs) > first_run:
            first_member = len(plan.members)
            for piece in pieces:
                plan.members += range(piece.token, piece.token + piece.length)
            plan.wide.append(Tile(first_member, len(plan.members), first_run, len(plan.runs)))
        for piece, start in self._alone:
            plan.narrow.append(Tile(len(plan.members), len(plan.members) + 1, len(plan.runs), len(plan.runs) + 1))
            plan.members.append(piece.token)
            plan.runs.append(Run(piece.table, start, piece.position + 1, 0, 1, piece.position))
            if start:
                plan.handed_over.append(piece.token)
        self._alone.clear()

    def _walk(self, pieces: list[_Piece], start: int, first_member: int) -> None:
        """Add the runs of a subtree, whose pieces share all positions before `start`."""
        if len(pieces) == 1 and pieces[0].is_decoding:
            self._alone.append((pieces[0], start))
            return
        stop = max(piece.position + piece.length for piece in pieces)
        shared = min((piece.shared for piece in pieces[1:]), default=None)
        if shared is not None:
            stop = min(stop, shared * BLOCK_SIZE)
        if stop > start:
            end_member = first_member + sum(piece.length for piece in pieces)
            earliest = min(piece.position for piece in pieces)
            self.plan.runs.append(Run(pieces[0].table, start, stop, first_member, end_member, earliest))
        if shared is None:
            return
        branches = [0, *(at for at in range(1, len(pieces)) if pieces[at].shared == shared), len(pieces)]
        for begin, end in pairwise(branches):
            self._walk(pieces[begin:end], shared * BLOCK_SIZE, first_member)
            first_member += sum(piece.length for piece in pieces[begin:end])
