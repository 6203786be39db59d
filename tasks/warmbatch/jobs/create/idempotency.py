"""Puts a job before the fleet, once for each idempotency key."""

from dataclasses import dataclass

from msgspec.structs import asdict

from warmbatch.jobs import flags
from warmbatch.jobs.deletion import purge
from warmbatch.jobs.records import JobEnd, JobRecord, find_job, write_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.record import Record


@dataclass(frozen=True)
class IdempotencyKey:
    """An idempotency key, and which of the jobs under it count as this same submission."""

    key: str
    since: float = 0.0
    # With a key that is only a digest of the request, two first tries are two submissions.
    is_first_try: bool = False


class _Entry(Record, frozen=True):
    job_id: str
    is_first_try: bool = False


def open_job(store: Store, job: JobRecord, claim: IdempotencyKey | None) -> JobRecord:
    """Returns the job, or the earlier one that holds the key. Nothing runs until it has a manifest."""
    while True:
        entries = _entries(store, claim.key, job.terms.team) if claim else []
        if claim and (earlier := _holder(store, entries, claim)):
            _check_same(earlier, job)
            return earlier
        flags.put(store, job.id, flags.OPEN)
        write_job(store, job)
        if not claim or _append(store, claim, job.terms.team, len(entries), job.id):
            return job
        purge(store, job.id)  # Another submitter took the key first.


def confirm_job(store: Store, job: JobRecord) -> None:
    """Call it once the manifest is stored, which may have taken long enough for the job to be given up."""
    if not records.exists(store, keys.job(job.id)):
        purge(store, job.id)
        raise WarmbatchError(f"Job {job.id} was deleted while its input was being stored.")
    if _ended_without_rows(store, job):
        raise WarmbatchError(f"Job {job.id} ended while its input was being stored; `status` says why. Submit again.")
    if not records.exists(store, keys.statistics(job.id)):
        flags.put(store, job.id, flags.OPEN)


def job_under(store: Store, key: str, team: str = keys.DEFAULT_TEAM) -> JobRecord | None:
    entries = _entries(store, key, team)
    return find_job(store, records.require(store, entries[-1], _Entry).job_id) if entries else None


def is_held(store: Store, claim: IdempotencyKey, team: str) -> bool:
    return _holder(store, _entries(store, claim.key, team), claim) is not None


def also_file_under(store: Store, key: str, job_id: str) -> None:
    if not _holder(store, entries := _entries(store, key, keys.DEFAULT_TEAM), IdempotencyKey(key)):
        _append(store, IdempotencyKey(key), keys.DEFAULT_TEAM, len(entries), job_id)


def _entries(store: Store, key: str, team: str) -> list[str]:
    return list(store.list(keys.key_history(key, team)))


def _holder(store: Store, entries: list[str], claim: IdempotencyKey) -> JobRecord | None:
    if not entries or ((last := records.require(store, entries[-1], _Entry)).is_first_try and claim.is_first_try):
        return None
    job = find_job(store, last.job_id)
    return job if job and job.created_at >= claim.since and not _ended_without_rows(store, job) else None


def _append(store: Store, claim: IdempotencyKey, team: str, number: int, job_id: str) -> bool:
    place = keys.entry(keys.key_history(claim.key, team), number)
    return records.write(store, place, _Entry(job_id, claim.is_first_try))


def _ended_without_rows(store: Store, job: JobRecord) -> bool:
    # In this order, because the verdict is removed only after the end is written.
    doomed = flags.read_stop_reason(store, job.id) and not records.exists(store, keys.manifest(job.id))
    end = records.read(store, keys.end(job.id), JobEnd)
    return not end.chunk_counts if end else bool(doomed)


def _check_same(earlier: JobRecord, job: JobRecord) -> None:
    old, new = _wishes(earlier), _wishes(job)
    if changed := [name for name in old if old[name] != new[name]]:
        raise Refused(
            f"This idempotency key belongs to job {earlier.id}, which was submitted with other "
            f"{' and '.join(changed)}; use a new key."
        )


def _wishes(job: JobRecord) -> dict[str, object]:
    core = {"input": job.input_digest, "model": job.model, "seed": job.seed, "shard_rows": job.shard_rows}
    return (
        core | {"parent": job.ancestors, "output expiry": job.output_seconds} | asdict(job.limits) | asdict(job.terms)
    )
