"""The jobs of a run. Each has a name within the run, so whoever goes on with the run finds it again."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmbatch.formats.row import Row
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.retry import new_retry, shard_retry
from warmbatch.jobs.images import ImageReader
from warmbatch.jobs.records import JobEnd, JobRecord, ModelPin, StoredOptions, TokenLimits, write_job
from warmbatch.jobs.runner.pinning import adopt_pin, require_pin
from warmbatch.jobs.shards import shard_rows_by_text
from warmbatch.recipes.state.images import RunImages
from warmbatch.recipes.state.lookup import failure_log, is_queued
from warmbatch.recipes.state.records import Run
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.settings import Task
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of


class StepModel(NamedTuple):
    name: str
    revision: str | None
    task: Task


class WaitingForJob(Exception):
    """The run cannot go on until this job has ended."""

    def __init__(self, job: JobRecord, model: StepModel) -> None:
        self.job = job
        self.model = model


class PinnedModel(Record, frozen=True):
    name: str
    pin: ModelPin


class _StepJobEntry(Record, frozen=True):
    job: JobRecord
    failures: int  # How often the run had failed by then. If it has failed since, it was then submitted again.


def finished_job(store: Store, run: Run, name: str, model: StepModel, rows: Callable[[], Iterable[Row]]) -> JobRecord:
    """Return the run's job with this name. Create it if need be, and raise `WaitingForJob` until it has completed."""
    job = _current_job(store, run, name, model)
    pin_key = run.keys.pin(digest_of(model))
    if records.exists(store, keys.end(job.id)):
        records.create_if_absent(store, pin_key, PinnedModel(model.name, require_pin(store, job)))
        return job
    if not records.exists(store, keys.manifest(job.id)):
        write_job(store, job)
        if pinned := records.read(store, pin_key, PinnedModel):  # No run mixes two versions of a model.
            adopt_pin(store, job, pinned.pin)
        if job.retry:
            shard_retry(store, job)
        else:
            shard_rows_by_text(store, job, ImageReader(RunImages(store, run.keys), (store, job)).rows(rows()))
    raise WaitingForJob(job, model)


def jobs_of(store: Store, run: Run) -> Iterator[JobRecord]:
    return (records.require(store, key, _StepJobEntry).job for key in store.list(run.keys.jobs))


def models_of(store: Store, run: Run) -> list[PinnedModel]:
    pinned = (records.require(store, key, PinnedModel) for key in store.list(run.keys.pins))
    return sorted(pinned, key=lambda model: model.name)


def _current_job(store: Store, run: Run, name: str, model: StepModel) -> JobRecord:
    """Return the latest job under the name. If that failed and the run was started again, return a retry of it."""
    failures = failure_log(store, run).next_number()
    log = NumberedLog(store, run.keys.job_log(name), _StepJobEntry)
    tail = log.tail()
    job = _new_step_job(run, name, model)
    if last := tail.last:
        end = records.read(store, keys.end(last.job.id), JobEnd)
        is_deleted = records.exists(store, keys.tombstone(last.job.id))
        if not is_deleted and (end is None or end.state == "completed"):
            return last.job
        # A run that is not queued has come here because the user ran the command again.
        if failures == last.failures and is_queued(store, run):
            raise WarmbatchError(_describe_failure(last.job, end, is_deleted=is_deleted))
        if not is_deleted:
            job = new_retry(store, last.job, "failed", TokenLimits(), time.time())
    return log.create_if_absent(tail.next_number, _StepJobEntry(job, failures)).job


def _describe_failure(job: JobRecord, end: JobEnd | None, *, is_deleted: bool) -> str:
    state = end.state if end and not is_deleted else "deleted"
    verb = f"was {state}" if state in ("cancelled", "deleted") else state
    why = f" {end.error}" if end and end.error else ""
    return f"Its job {job.id} {verb}.{why}"


def _new_step_job(run: Run, name: str, model: StepModel) -> JobRecord:
    now = time.time()
    labels = run.options.labels | {"recipe": run.name, "run": run.id, "step": name}
    return new_job(
        now=now,
        input_name=f"recipe {run.name}",
        model=model.name,
        seed=run.context.seed,
        options=StoredOptions(priority=run.options.priority, labels=labels, revision=model.revision),
    )
