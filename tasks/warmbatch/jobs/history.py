"""Finds the job that a `run` command means: the one it began earlier, a retry of that, or a new one.

All that decides the answers goes into a fingerprint, except the limits that a retry may change. Under it, a numbered
list names each job as it became the current one.
"""

import time
from dataclasses import dataclass

import msgspec
import xxhash

from warmbatch.jobs import records
from warmbatch.jobs.records import End, Job, Limits, RetryKind
from warmbatch.jobs.retry import child_of
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record


@dataclass(frozen=True)
class Intent:
    """What a command asks for."""

    input_name: str
    input_digest: str
    model: str
    model_version: str
    dtype: str
    seed: int
    shard_rows: int
    limits: Limits
    retry: RetryKind | None = None
    trust_remote_code: bool = False

    @property
    def fingerprint(self) -> str:
        parts = [self.input_digest, self.model, self.model_version, self.dtype, self.seed, self.trust_remote_code]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(parts))


class _Entry(Record, frozen=True):
    job_id: str


def find_or_create_job(store: Store, intent: Intent) -> Job:
    while True:
        entries = [records.require(store, key, _Entry) for key in store.list(keys.run_history(intent.fingerprint))]
        jobs = [records.read_job(store, entry.job_id) for entry in entries]
        job = _retry(store, intent, jobs) if intent.retry else _first_run(store, intent, jobs)
        if jobs and job == jobs[-1]:
            return job
        store.create(keys.job(job.id), [records.encode(job)])
        if store.create(keys.run_entry(intent.fingerprint, len(jobs)), [records.encode(_Entry(job.id))]):
            return job
        # The same command, started twice at once: look again and join the other.


def _first_run(store: Store, intent: Intent, jobs: list[Job]) -> Job:
    for job in reversed(jobs):
        if records.read_job(store, job.root_id).limits == intent.limits:
            return job
    return Job(
        format=records.FORMAT,
        id=records.new_job_id(),
        created_at=time.time(),
        input_name=intent.input_name,
        model=intent.model,
        model_version=intent.model_version,
        seed=intent.seed,
        shard_rows=intent.shard_rows,
        limits=intent.limits,
    )


def _retry(store: Store, intent: Intent, jobs: list[Job]) -> Job:
    assert intent.retry
    if not jobs:
        raise Refused(
            f"There is nothing to retry: {store} has no run of this input with this model, --dtype and --seed; "
            "run without --retry first."
        )
    current, first = jobs[-1], records.read_job(store, jobs[-1].root_id).limits
    limits = Limits(
        intent.limits.max_tokens or first.max_tokens, intent.limits.max_model_len or current.limits.max_model_len
    )
    ended = records.read(store, keys.end(current.id), End) is not None
    # Failures may pass on another try, but the same limit would cut the same rows off again.
    if (current.retry, current.limits) == (intent.retry, limits) and (not ended or intent.retry == "length"):
        return current
    if not ended:
        raise Refused(f"Job {current.id} is unfinished; run the command that began it again, then retry.")
    return child_of(store, current, intent.retry, limits)
