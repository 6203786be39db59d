"""Counts a team's unfinished rows."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from warmbatch.concurrency import in_parallel
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.create.pending_input import PendingInput
from warmbatch.jobs.records import Manifest, find_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord, Refused


class _Size(NamedTuple):
    team: str | None = None
    rows: int = 0
    is_known: bool = False  # It has a manifest, so this never changes.


class QueuedRows:
    def __init__(self) -> None:
        self._known: dict[str, _Size] = {}

    def of_team(self, store: Store, board: StateCache, team: str, but: str = "") -> int:
        active = [job_id for job_id, wanted in flags.of_all_jobs(store).items() if flags.takes_results(wanted)]
        known = self._known
        sizes = {job_id: known[job_id] for job_id in active if job_id in known}
        others = [job_id for job_id in active if job_id not in sizes]
        sizes.update(zip(others, in_parallel(partial(_read_size, store), others), strict=True))
        self._known = {job_id: size for job_id, size in sizes.items() if size.is_known}
        own = {job_id: size.rows for job_id, size in sizes.items() if size.team == team and job_id != but}
        rows = sum(own.values())
        for cached in board.read_jobs(own):
            if cached.progress:
                rows -= cached.progress.totals.rows
        return max(0, rows)


def _read_size(store: Store, job_id: str) -> _Size:
    with suppress(CorruptRecord, Refused):  # One job's records must not stop every submission.
        if job := find_job(store, job_id):
            if manifest := records.read(store, keys.manifest(job_id), Manifest):
                return _Size(job.terms.team, manifest.rows, is_known=True)
            if ticket := records.read(store, keys.ticket(job_id), PendingInput):
                return _Size(job.terms.team, ticket.least_rows)
    return _Size()
