"""Counts a team's unfinished rows."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.create.pending_input import PendingInput
from warmbatch.jobs.records import Manifest, find_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused


class _Size(NamedTuple):
    team: str | None = None
    rows: int = 0
    is_final: bool = False  # The job has a manifest, so its size never changes.


class QueuedRows:
    def __init__(self) -> None:
        self._final_sizes: dict[str, _Size] = {}

    def of_team(self, store: Store, cache: StateCache, team: str, except_job: str = "") -> int:
        """Return how many rows of the team's active jobs have no result yet."""
        active = [job_id for job_id, job_flags in flags.of_all_jobs(store).items() if flags.takes_results(job_flags)]
        known = self._final_sizes  # Another thread may replace the attribute meanwhile.
        sizes = {job_id: known[job_id] for job_id in active if job_id in known}
        unknown = [job_id for job_id in active if job_id not in sizes]
        sizes.update(zip(unknown, in_parallel(partial(_read_size, store), unknown), strict=True))
        self._final_sizes = {job_id: size for job_id, size in sizes.items() if size.is_final}
        own = {job_id: size.rows for job_id, size in sizes.items() if size.team == team and job_id != except_job}
        done = sum(cached.progress.counters.rows for cached in cache.read_jobs(own) if cached.progress)
        return max(0, sum(own.values()) - done)


def _read_size(store: Store, job_id: str) -> _Size:
    with suppress(CorruptRecord, Refused):  # One job's records must not stop every submission.
        if job := find_job(store, job_id):
            if manifest := records.read(store, keys.manifest(job_id), Manifest):
                return _Size(job.options.team, manifest.rows, is_final=True)
            if pending := records.read(store, keys.pending_input(job_id), PendingInput):
                return _Size(job.options.team, pending.least_rows)
    return _Size()
