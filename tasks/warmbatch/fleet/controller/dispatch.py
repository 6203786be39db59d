"""Decides what waits in a queue: higher priorities first, and jobs of one priority in turn."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice
from typing import NamedTuple

QueuedShard = tuple[str, int]  # A job's id and a shard's number.

QUEUE_LENGTH = 64  # A queue is refilled five times a second, so it can feed a model about 300 shards a second.


class RunnableJob(NamedTuple):
    job_id: str
    priority: float
    created_at: float
    free_shards: Iterable[int]  # These are unfinished and have no lease. They come in order.


class FairShare:
    """Plans one queue, and remembers when each job last had its turn."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._last_turn: dict[str, int] = {}
        self._planned: list[QueuedShard] = []

    def plan(self, jobs: list[RunnableJob], waiting: list[QueuedShard]) -> list[QueuedShard]:
        """Return what the queue should hold now. If shards were only taken from it, it extends `waiting`."""
        still_there = set(waiting)
        # A shard that was just taken may not have its lease yet, so it is left out of this one plan.
        taken = [queued for queued in self._planned if queued not in still_there]
        last_turn = self._last_turn | {job_id: next(self._clock) for job_id, _ in taken}
        # A new job joins at the back, or a stream of small ones would starve a large one.
        by_age = sorted(jobs, key=lambda job: job.created_at)
        self._last_turn = {job.job_id: last_turn.get(job.job_id) or next(self._clock) for job in by_age}
        ordered = sorted(jobs, key=lambda job: (-job.priority, self._last_turn[job.job_id]))
        levels = (level for _, level in groupby(ordered, key=lambda job: job.priority))
        in_order = (queued for level in levels for queued in _in_turn(level, set(taken)))
        self._planned = list(islice(in_order, QUEUE_LENGTH))
        return self._planned


def _in_turn(jobs: Iterable[RunnableJob], skipped: set[QueuedShard]) -> Iterator[QueuedShard]:
    """Yield one shard of each job in turn, until none has any left."""
    rotation = deque((job.job_id, iter(job.free_shards)) for job in jobs)
    while rotation:
        job_id, shards = rotation.popleft()
        if queued := next(((job_id, shard) for shard in shards if (job_id, shard) not in skipped), None):
            yield queued
            rotation.append((job_id, shards))
