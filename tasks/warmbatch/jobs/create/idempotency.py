"""Hands a job to the fleet, once for each idempotency key.

Each key has a numbered log of the jobs that were submitted under it. The last of them holds the key.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import asdict

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.jobs import flags
from warmbatch.jobs.deletion import purge
from warmbatch.jobs.records import JobEnd, JobRecord, find_job, write_job
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import LogTail, NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.record import Record

_SWEEP_SECONDS = 120.0
_SWEPT_AT_ONCE = 256


@dataclass(frozen=True)
class IdempotencyKey:
    """An idempotency key, and which of the jobs under it count as this same submission."""

    key: str
    since: float = 0.0
    # With a key that is only a digest of the request, two first tries are two submissions.
    is_first_try: bool = False


class _KeyEntry(Record, frozen=True):
    job_id: str
    is_first_try: bool = False


class KeySweeper:
    """Removes the entries of jobs that are gone. It goes through all keys in turn, for a while at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries = self._all_entries()

    def sweep_some(self) -> None:
        deadline = time.monotonic() + _SWEEP_SECONDS
        while entries := list(islice(self._entries, _SWEPT_AT_ONCE)):
            for _ in in_parallel(self._remove_if_orphaned, entries):
                pass
            if time.monotonic() > deadline:
                return
        self._entries = self._all_entries()

    def _all_entries(self) -> Iterator[str]:
        for team in {keys.DEFAULT_TEAM, *self._store.folders(keys.TEAMS)}:
            yield from self._store.list(keys.idempotency_logs(team))

    def _remove_if_orphaned(self, key: str) -> None:
        """A job is stored before its entry, so none is taken for gone while it is being submitted."""
        with suppress(CorruptRecord):
            entry = records.read(self._store, key, _KeyEntry)
            if entry and not records.exists(self._store, keys.job(entry.job_id)):
                self._store.delete(key)
                self._store.remove_if_empty(f"{key.rpartition('/')[0]}/")


def open_job(store: Store, job: JobRecord, key: IdempotencyKey | None) -> JobRecord:
    """Store the job and return it, or return the earlier one that holds the key. None runs before it has a manifest."""
    if key is None:
        _store_as_open(store, job)
        return job
    log = _log(store, key.key, job.options.team)
    while True:
        tail = _tail(log)
        if earlier := _holder(store, tail.last, key):
            _check_same(earlier, job)
            return earlier
        _store_as_open(store, job)
        if log.try_append(tail.next_number, _KeyEntry(job.id, key.is_first_try)):
            return job
        purge(store, job.id)  # Another submitter took the key first.


def confirm_job(store: Store, job: JobRecord) -> None:
    """Check that the job is still wanted once its manifest is stored, which may have taken a long time."""
    if not records.exists(store, keys.job(job.id)):
        purge(store, job.id)
        raise WarmbatchError(f"Job {job.id} was deleted while its input was being stored.")
    if _ended_without_rows(store, job):
        raise WarmbatchError(f"Job {job.id} ended while its input was being stored; `status` says why. Submit again.")
    if not records.exists(store, keys.statistics(job.id)):
        flags.put(store, job.id, flags.OPEN)


def find_job_by_key(store: Store, key: str, team: str = keys.DEFAULT_TEAM) -> JobRecord | None:
    """Return the job that was last submitted under the key, whatever became of it."""
    last = _tail(_log(store, key, team)).last
    return find_job(store, last.job_id) if last else None


def is_held(store: Store, key: IdempotencyKey, team: str) -> bool:
    """Return whether a submission with this key would get an earlier job."""
    return _holder(store, _tail(_log(store, key.key, team)).last, key) is not None


def add_key_for_job(store: Store, key: str, job_id: str) -> None:
    """Let a job of the default team be found under a further key, unless another job holds that."""
    log = _log(store, key, keys.DEFAULT_TEAM)
    tail = _tail(log)
    if not _holder(store, tail.last, IdempotencyKey(key)):
        log.try_append(tail.next_number, _KeyEntry(job_id))


def _log(store: Store, key: str, team: str) -> NumberedLog[_KeyEntry]:
    return NumberedLog(store, keys.idempotency_log(key, team), _KeyEntry)


def _tail(log: NumberedLog[_KeyEntry]) -> LogTail[_KeyEntry]:
    try:
        return log.tail()
    except CorruptRecord:  # The sweeper may have removed the entry after it was listed.
        return log.tail()


def _store_as_open(store: Store, job: JobRecord) -> None:
    flags.put(store, job.id, flags.OPEN)
    write_job(store, job)


def _holder(store: Store, last: _KeyEntry | None, key: IdempotencyKey) -> JobRecord | None:
    if last is None or (last.is_first_try and key.is_first_try):
        return None
    job = find_job(store, last.job_id)
    if job is None or job.created_at < key.since or _ended_without_rows(store, job):
        return None
    return job


def _ended_without_rows(store: Store, job: JobRecord) -> bool:
    # In this order, because the stop reason is removed only after the end is written.
    is_stopping = flags.read_stop_reason(store, job.id) and not records.exists(store, keys.manifest(job.id))
    end = records.read(store, keys.end(job.id), JobEnd)
    return not end.chunk_counts if end else bool(is_stopping)


def _check_same(earlier: JobRecord, job: JobRecord) -> None:
    old = _submitted_with(earlier)
    new = _submitted_with(job)
    if changed := [name for name in old if old[name] != new[name]]:
        raise Refused(
            f"This idempotency key belongs to job {earlier.id}, which was submitted with other "
            f"{' and '.join(changed)}; use a new key."
        )


def _submitted_with(job: JobRecord) -> dict[str, object]:
    """Return all that a repeated submission must agree on, by the name that a message gives it."""
    return {
        "input": job.input_digest,
        "model": job.model,
        "seed": job.seed,
        "shard_rows": job.shard_rows,
        "parent": job.ancestors,
        "output expiry": job.output_seconds,
        **asdict(job.limits),
        **asdict(job.options),
    }
