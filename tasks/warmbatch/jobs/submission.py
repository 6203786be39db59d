"""Puts a job before the fleet, once for each idempotency key."""

from msgspec.structs import asdict

from warmbatch.jobs import marks, records
from warmbatch.jobs.deletion import sweep
from warmbatch.jobs.records import End, Job
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.record import Record


class _Entry(Record, frozen=True):
    job_id: str


def open_job(store: Store, job: Job, key: str | None, afresh: bool = False) -> Job:
    """Returns the job, or unless `afresh` the earlier one that holds the key. Nothing runs until it has a manifest."""
    history = key and keys.key_history(key, job.terms.team)
    while True:
        entries = list(store.list(history)) if history else []
        if not afresh and (earlier := _latest(store, entries)) and not _ended_without_rows(store, earlier):
            _check_same(earlier, job)
            return earlier
        marks.put(store, job.id, marks.OPEN)
        records.write_job(store, job)
        if not history or _append(store, history, len(entries), job.id):
            return job
        sweep(store, job.id)  # Another submitter took the key first.


def confirm_job(store: Store, job: Job) -> None:
    """Call it once the manifest is stored, which may have taken long enough for the job to be given up."""
    if not records.exists(store, keys.job(job.id)):
        sweep(store, job.id)
        raise WarmbatchError(f"Job {job.id} was deleted while its input was being stored.")
    if _ended_without_rows(store, job):
        raise WarmbatchError(f"Job {job.id} ended while its input was being stored; `status` says why. Submit again.")
    if not records.exists(store, keys.statistics(job.id)):
        marks.put(store, job.id, marks.OPEN)


def job_under(store: Store, key: str, team: str = keys.DEFAULT_TEAM) -> Job | None:
    return _latest(store, list(store.list(keys.key_history(key, team))))


def holder_of(store: Store, key: str, team: str) -> Job | None:
    """The job that `open_job` would return instead of a new one."""
    job = job_under(store, key, team)
    return None if job is None or _ended_without_rows(store, job) else job


def also_file_under(store: Store, key: str, job_id: str) -> None:
    entries = list(store.list(history := keys.key_history(key, keys.DEFAULT_TEAM)))
    if (holder := _latest(store, entries)) is None or _ended_without_rows(store, holder):
        _append(store, history, len(entries), job_id)


def _latest(store: Store, entries: list[str]) -> Job | None:
    return records.find_job(store, records.require(store, entries[-1], _Entry).job_id) if entries else None


def _append(store: Store, history: str, number: int, job_id: str) -> bool:
    return store.create(keys.entry(history, number), [records.encode(_Entry(job_id))])


def _ended_without_rows(store: Store, job: Job) -> bool:
    # In this order, because the verdict is removed only after the end is written.
    doomed = marks.read_verdict(store, job.id) and not records.exists(store, keys.manifest(job.id))
    end = records.read(store, keys.end(job.id), End)
    return not end.chunk_counts if end else bool(doomed)


def _check_same(earlier: Job, job: Job) -> None:
    old, new = _wishes(earlier), _wishes(job)
    if changed := [name for name in old if old[name] != new[name]]:
        raise Refused(
            f"This idempotency key belongs to job {earlier.id}, which was submitted with other "
            f"{' and '.join(changed)}; use a new key."
        )


def _wishes(job: Job) -> dict[str, object]:
    core = {"input": job.input_digest, "model": job.model, "seed": job.seed, "shard_rows": job.shard_rows}
    return core | {"parent": job.ancestors} | asdict(job.limits) | asdict(job.terms)
