"""Decides what waits in a queue: higher priorities first, then teams in turn, and each team's jobs in turn."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import count, groupby, islice
from typing import NamedTuple

from warmbatch.storage.keys import DEFAULT_TEAM

QueuedShard = tuple[str, int]  # A job's id and a shard's number.

QUEUE_LENGTH = 64  # A queue is refilled five times a second, so it can feed a model about 300 shards a second.


class RunnableJob(NamedTuple):
    job_id: str
    priority: float
    created_at: float
    free_shards: Iterable[int]  # These are unfinished and have no lease. They come in order.
    team: str = DEFAULT_TEAM


class FairShare:
    """Plans one queue, and remembers when each team and each job last had its turn."""

    def __init__(self) -> None:
        self._clock = count(1)
        self._job_turns: dict[str, int] = {}
        self._team_turns: dict[str, int] = {}
        self._teams: dict[str, str] = {}  # By job.
        self.planned: list[QueuedShard] = []

    def plan(self, jobs: list[RunnableJob], waiting: list[QueuedShard]) -> list[QueuedShard]:
        """Return what the queue should hold now. If shards were only taken from it, it extends `waiting`."""
        still_there = set(waiting)
        # A shard that was just taken may not have its lease yet, so it is left out of this one plan.
        taken = [queued for queued in self.planned if queued not in still_there]
        by_age = sorted(jobs, key=lambda job: job.created_at)
        served_jobs = [job_id for job_id, _ in taken]
        served_teams = [self._teams[job_id] for job_id in served_jobs]
        self._job_turns = self._next_turns(self._job_turns, served_jobs, (job.job_id for job in by_age))
        self._team_turns = self._next_turns(self._team_turns, served_teams, (job.team for job in by_age))
        self._teams = {job.job_id: job.team for job in jobs}

        ordered = sorted(jobs, key=lambda job: (-job.priority, self._team_turns[job.team], self._job_turns[job.job_id]))
        levels = (level for _, level in groupby(ordered, key=lambda job: job.priority))
        in_order = (queued for level in levels for queued in _by_team_and_job(level, set(taken)))
        self.planned = list(islice(in_order, QUEUE_LENGTH))
        return self.planned

    def _next_turns(self, turns: dict[str, int], served: list[str], present: Iterable[str]) -> dict[str, int]:
        """A newcomer joins at the back, or a stream of small jobs would starve a large one."""
        turns = turns | {name: next(self._clock) for name in served}
        return {name: turns.get(name) or next(self._clock) for name in dict.fromkeys(present)}


def _by_team_and_job(jobs: Iterable[RunnableJob], skipped: set[QueuedShard]) -> Iterator[QueuedShard]:
    by_team = defaultdict(list)
    for job in jobs:
        by_team[job.team].append(_shards_of(job, skipped))
    return _in_turn(map(_in_turn, by_team.values()))


def _shards_of(job: RunnableJob, skipped: set[QueuedShard]) -> Iterator[QueuedShard]:
    return ((job.job_id, shard) for shard in job.free_shards if (job.job_id, shard) not in skipped)


def _in_turn(sources: Iterable[Iterator[QueuedShard]]) -> Iterator[QueuedShard]:
    """Yield one shard of each source in turn, until none has any left."""
    rotation = deque(sources)
    while rotation:
        source = rotation.popleft()
        if queued := next(source, None):
            yield queued
            rotation.append(source)
