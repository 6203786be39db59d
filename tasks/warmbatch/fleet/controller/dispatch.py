"""Decides what waits in a queue: higher priorities first, and jobs of one priority in turn."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice
from typing import NamedTuple

Slot = tuple[str, int]  # A job's id and a shard's number.

WINDOW = 64  # Refilled five times a second, it feeds a model some 300 shards a second.


class Demand(NamedTuple):
    job_id: str
    priority: float
    created_at: float
    free_shards: Iterable[int]  # Unfinished and without a lease, in order.


class FairShare:
    """For one queue."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._last_turn: dict[str, int] = {}
        self._planned: list[Slot] = []

    def plan(self, demands: list[Demand], waiting: list[Slot]) -> list[Slot]:
        """What should be waiting now. While nothing happens but shards being taken, it extends what is."""
        still_there = set(waiting)
        # Some may not have their lease yet, so they are left out once.
        taken = [slot for slot in self._planned if slot not in still_there]
        turns = self._last_turn | {job_id: next(self._clock) for job_id, _ in taken}
        # A new job joins at the back, or a stream of small ones would starve a large one.
        by_age = sorted(demands, key=lambda demand: demand.created_at)
        self._last_turn = {demand.job_id: turns.get(demand.job_id) or next(self._clock) for demand in by_age}
        ordered = sorted(demands, key=lambda demand: (-demand.priority, self._last_turn[demand.job_id]))
        levels = (level for _, level in groupby(ordered, key=lambda demand: demand.priority))
        self._planned = list(islice((slot for level in levels for slot in _in_turn(level, set(taken))), WINDOW))
        return self._planned


def _in_turn(demands: Iterable[Demand], skipped: set[Slot]) -> Iterator[Slot]:
    ring = deque((demand.job_id, iter(demand.free_shards)) for demand in demands)
    while ring:
        job_id, shards = ring.popleft()
        if slot := next(((job_id, shard) for shard in shards if (job_id, shard) not in skipped), None):
            yield slot
            ring.append((job_id, shards))
