"""Finds the job that a `run` command means: the one it began earlier, a retry of that, or a new one.

All that decides the answers goes into a fingerprint, except the limits that a retry may change. Under it, a numbered
list names each job as it became the current one.
"""

import time
from dataclasses import dataclass

import msgspec
import xxhash

from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.create.retry import child_of
from warmbatch.jobs.records import (
    FORMAT,
    JobEnd,
    JobRecord,
    ModelPin,
    RetryKind,
    StoredOptions,
    TokenLimits,
    find_job,
    read_job,
    write_job,
)
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record


@dataclass(frozen=True)
class Intent:
    """What a command asks for."""

    input_name: str
    input_digest: str
    output: str  # A digest of its address.
    model: str
    model_version: str
    dtype: str
    seed: int
    shard_rows: int
    limits: TokenLimits
    retry: RetryKind | None = None
    trust_remote_code: bool = False
    variant: str = ""  # A digest of any other settings that change answers.
    question: PromptSpec | None = None
    adapters: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        parts = [self.input_digest, self.model, self.model_version, self.dtype, self.seed, self.trust_remote_code]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts + [self.variant] * bool(self.variant)))


class _Entry(Record, frozen=True):
    job_id: str
    output: str


def find_or_create_job(store: Store, intent: Intent) -> JobRecord:
    history = keys.run_history(intent.fingerprint)
    while True:
        entries = [records.require(store, key, _Entry) for key in store.list(history)]
        found = [(job, entry) for entry in entries if (job := find_job(store, entry.job_id))]
        jobs = [job for job, _ in found]
        # One input may have been run with several limits; a retry means the run that wrote its own output.
        same_output = [job for job, entry in found if entry.output == intent.output]
        job = _retry(store, intent, same_output or jobs) if intent.retry else _first_run(store, intent, jobs)
        entry = _Entry(job.id, intent.output)
        if entries[-1:] == [entry]:
            return job
        write_job(store, job)
        if records.write(store, keys.entry(history, len(entries)), entry):
            return job
        # The same command, started twice at once: look again and join the other.


def _first_run(store: Store, intent: Intent, jobs: list[JobRecord]) -> JobRecord:
    for job in reversed(jobs):
        # An unfinished retry is left to its own command, which may be one that can never start.
        if read_job(store, job.root_id).limits == intent.limits and (not job.retry or _ended(store, job)):
            return job
    now = time.time()
    return JobRecord(
        format=FORMAT,
        id=records.new_id(now),
        created_at=now,
        input_name=intent.input_name,
        model=intent.model,
        model_version=intent.model_version,
        seed=intent.seed,
        shard_rows=intent.shard_rows,
        limits=intent.limits,
        terms=StoredOptions(adapters=list(intent.adapters)),
        question=intent.question,
    )


def _retry(store: Store, intent: Intent, jobs: list[JobRecord]) -> JobRecord:
    assert intent.retry
    parent = next((job for job in reversed(jobs) if _ended(store, job) or _is_begun_root(store, job)), None)
    if parent is None:
        raise Refused(
            f"There is nothing to retry: {store} has no run of this input with this model, --dtype and --seed; "
            "run without --retry first."
        )
    if not _ended(store, parent):
        raise Refused(f"Job {parent.id} is unfinished; run the command that began it again, then retry.")
    max_tokens = intent.limits.max_tokens or read_job(store, parent.root_id).limits.max_tokens
    limits = TokenLimits(max_tokens, intent.limits.max_model_len or parent.limits.max_model_len)
    # Failures may pass on another try, but the same limit would cut the same rows off again.
    if intent.retry == parent.retry == "length" and limits == parent.limits:
        return parent
    children = (job for job in jobs if job.ancestors[-1:] == [parent.id])
    begun = (job for job in children if (job.retry, job.limits) == (intent.retry, limits))
    return next(begun, None) or child_of(store, parent, intent.retry, limits, time.time())


def _ended(store: Store, job: JobRecord) -> bool:
    return records.read(store, keys.end(job.id), JobEnd) is not None


def _is_begun_root(store: Store, job: JobRecord) -> bool:
    return not job.retry and records.read(store, keys.pin(job.id), ModelPin) is not None
