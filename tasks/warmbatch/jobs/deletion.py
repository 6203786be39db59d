"""Removes jobs: on request, when their retention is over, and again whatever a slow writer has added since."""

from collections.abc import Iterator
from contextlib import suppress

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.jobs import flags
from warmbatch.jobs.records import find_job
from warmbatch.storage import keys, records
from warmbatch.storage.expiry_queue import JOB_DELETIONS
from warmbatch.storage.store.base import Store, fetch
from warmbatch.teams import uploaded_files
from warmbatch.teams.stored_bytes import forget_job_size
from warmbatch_worker.errors import Refused

_PURGE_AGAIN_SECONDS = (60, 24 * 3600)  # The first also finishes the work of a `delete` that was killed.
_TOMBSTONE_SECONDS = 2 * 24 * 3600
_RECHECK_SECONDS = 3600


def delete_job(store: Store, job_id: str, now: float) -> None:
    for seconds in _PURGE_AGAIN_SECONDS:
        JOB_DELETIONS.add(store, now + seconds, job_id)
    leave_tombstone(store, job_id, now)
    purge(store, job_id)


def leave_tombstone(store: Store, id: str, now: float) -> None:
    """Mark a job or a run as deleted, for those who may still be writing to it."""
    store.create(keys.tombstone(id), [b"%d" % now])


def remove_old_tombstones(store: Store, now: float) -> None:
    """Those of format 4 have no time, and are taken for old."""

    def remove_if_old(key: str) -> None:
        if int(fetch(store, key) or 0) + _TOMBSTONE_SECONDS < now:
            store.delete(key)

    for _ in in_parallel(remove_if_old, store.list(keys.TOMBSTONES)):
        pass


def purge(store: Store, job_id: str) -> None:
    """Remove everything that is stored for the job, except its tombstone."""
    with suppress(CorruptRecord, Refused):
        if job := find_job(store, job_id):
            for kind in uploaded_files.RESULT_KINDS:
                uploaded_files.remove(store, job.options.team, f"{job_id}-{kind}")
            store.delete(keys.team_jobs(job.options.team) + job_id)
            forget_job_size(store, job.options.team, job_id)
    store.delete(keys.job(job_id))  # Before the rest, so that readers find no job instead of a damaged one.
    flags.remove(store, job_id, flags.OPEN)
    store.delete_all(keys.job_flags(job_id))
    store.delete_all(keys.job_folder(job_id))


def purge_if_deleted(store: Store, job_id: str) -> bool:
    """Return whether the job is deleted, and if so remove what the caller may have written to it since."""
    if deleted := records.exists(store, keys.tombstone(job_id)):
        purge(store, job_id)
    return deleted


def retries_of(store: Store, job_id: str) -> list[str]:
    """Return the job's own retries, which cannot be read without it. This works for a corrupt job too."""
    listed = [key.rpartition("/")[2] for key in store.list(keys.retries(job_id))]
    return [retry for retry in listed if records.exists(store, keys.job(retry))]


def due_deletions(store: Store, now: float) -> Iterator[tuple[str, str]]:
    """Yield each entry of the deletion queue whose time has come, with its job's id."""
    return JOB_DELETIONS.due(store, now)


def delete_due_job(store: Store, due_key: str, job_id: str, now: float) -> None:
    """Delete a job that is due, or put it off while it has retries. Then remove its entry from the queue."""
    if not purge_if_deleted(store, job_id) and (job := find_job(store, job_id)):
        if retries_of(store, job_id):
            JOB_DELETIONS.add(store, now + min(job.options.retention or 0, _RECHECK_SECONDS), job_id)
        else:
            delete_job(store, job_id, now)
    store.delete(due_key)
