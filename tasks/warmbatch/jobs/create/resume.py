"""Finds the job that a local run means: the one that it began earlier, a retry of that, or a new one.

All that decides the answers goes into a fingerprint, except the limits that a retry may change. Under the fingerprint,
a numbered log names each job as it became the current one.
"""

import os

import msgspec
import xxhash

from warmbatch.jobs.create.retry import new_retry, retry_limits
from warmbatch.jobs.records import JobRecord, Manifest, RetryKind, find_job, read_job, write_job
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.record import Record


class _RunEntry(Record, frozen=True):
    job_id: str
    output: str  # A digest of the output's address.


def job_fingerprint(job: JobRecord, *, dtype: str, trust_remote_code: bool = False, settings_digest: str = "") -> str:
    """Return a digest of all that decides a job's answers. Stores are indexed by it, so its value must not change."""
    parts = [job.input_digest, job.model, job.model_version, dtype, job.seed, trust_remote_code]
    if settings_digest:
        parts.append(settings_digest)
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts))


def find_or_create_job(
    store: Store,
    new: JobRecord,
    fingerprint: str,
    output: str,
    retry: RetryKind | None = None,
    engine: str = "auto",
    afresh: bool = False,
) -> JobRecord:
    """Return the earlier job that has this fingerprint and the new one's limits, or else store the new one.

    With `retry`, return a retry of the job that last wrote this output, with the new job's limits. An `engine` that is
    named passes over the jobs that began with another, which `auto` may have stood for. `afresh` passes over all but
    an unfinished job that has computed every result that it has.
    """
    log = NumberedLog(store, keys.resume_log(fingerprint), _RunEntry)
    output_digest = xxhash.xxh3_64_hexdigest(os.fsencode(output))
    while True:
        entries, next_number = log.read_all()
        found = [(job, entry) for entry in entries if (job := find_job(store, entry.job_id))]
        jobs = [job for job, _ in found]
        if retry:
            # One input may have been run with several limits; a retry means the run that wrote its own output.
            same_output = [job for job, entry in found if entry.output == output_digest]
            job = _find_or_make_retry(store, new, retry, same_output or jobs)
        else:
            if afresh:
                jobs = [job for job in jobs[-1:] if _is_unfinished_without_reuse(store, job)]
            job = _find_earlier(store, new, [job for job in jobs if _may_run_on(store, job, engine)]) or new
        entry = _RunEntry(job.id, output_digest)
        if entries[-1:] == [entry]:
            return job
        write_job(store, job)
        if log.try_append(next_number, entry):
            return job
        # The same command was started twice at once, so look again and join the other.


def _is_unfinished_without_reuse(store: Store, job: JobRecord) -> bool:
    manifest = records.read(store, keys.manifest(job.id), Manifest)
    return manifest is not None and not manifest.reused.rows and not _has_ended(store, job)


def _may_run_on(store: Store, job: JobRecord, engine: str) -> bool:
    pin = None if engine == "auto" else read_pin(store, job)
    return pin is None or pin.engine == engine


def _find_earlier(store: Store, new: JobRecord, jobs: list[JobRecord]) -> JobRecord | None:
    for job in reversed(jobs):
        # An unfinished retry is left to its own command, which may be one that can never start.
        if read_job(store, job.root_id).limits == new.limits and (not job.retry or _has_ended(store, job)):
            return job
    return None


def _find_or_make_retry(store: Store, new: JobRecord, kind: RetryKind, jobs: list[JobRecord]) -> JobRecord:
    parent = next((job for job in reversed(jobs) if _has_ended(store, job) or _is_begun_root(store, job)), None)
    if parent is None:
        raise Refused(
            f"There is nothing to retry: {store} has no run of this very input with this model and these options. If "
            f"you have corrected the input, leave out {option_name('retry')}: the unchanged rows are then kept."
        )
    if not _has_ended(store, parent):
        raise Refused(f"Job {parent.id} is unfinished; run the command that began it again, then retry.")
    limits = retry_limits(store, parent, new.limits)
    # Failures may pass on another try, but the same limit would cut the same rows off again.
    if kind == parent.retry == "length" and limits == parent.limits:
        return parent
    for job in jobs:
        if job.parent_id == parent.id and job.retry == kind and job.limits == limits:
            return job
    return new_retry(store, parent, kind, limits, new.created_at)


def _has_ended(store: Store, job: JobRecord) -> bool:
    return records.exists(store, keys.end(job.id))


def _is_begun_root(store: Store, job: JobRecord) -> bool:
    return not job.retry and records.exists(store, keys.pin(job.root_id))
