"""Decides what waits in a queue: higher priorities first, and jobs of one priority in turn."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice
from typing import NamedTuple

QueuedShard = tuple[str, int]  # A job's id and a shard's number.

QUEUE_LENGTH = 64  # Refilled five times a second, it feeds a model some 300 shards a second.


class RunnableJob(NamedTuple):
    job_id: str
    priority: float
    created_at: float
    free_shards: Iterable[int]  # Unfinished and without a lease, in order.


class FairShare:
    """For one queue."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._last_turn: dict[str, int] = {}
        self._planned: list[QueuedShard] = []

    def plan(self, jobs: list[RunnableJob], waiting: list[QueuedShard]) -> list[QueuedShard]:
        """What should be waiting now. While nothing happens but shards being taken, it extends what is."""
        still_there = set(waiting)
        # Some may not have their lease yet, so they are left out once.
        taken = [slot for slot in self._planned if slot not in still_there]
        turns = self._last_turn | {job_id: next(self._clock) for job_id, _ in taken}
        # A new job joins at the back, or a stream of small ones would starve a large one.
        by_age = sorted(jobs, key=lambda job: job.created_at)
        self._last_turn = {job.job_id: turns.get(job.job_id) or next(self._clock) for job in by_age}
        ordered = sorted(jobs, key=lambda job: (-job.priority, self._last_turn[job.job_id]))
        levels = (level for _, level in groupby(ordered, key=lambda job: job.priority))
        self._planned = list(islice((slot for level in levels for slot in _in_turn(level, set(taken))), QUEUE_LENGTH))
        return self._planned


def _in_turn(jobs: Iterable[RunnableJob], skipped: set[QueuedShard]) -> Iterator[QueuedShard]:
    ring = deque((job.job_id, iter(job.free_shards)) for job in jobs)
    while ring:
        job_id, shards = ring.popleft()
        if slot := next(((job_id, shard) for shard in shards if (job_id, shard) not in skipped), None):
            yield slot
            ring.append((job_id, shards))
