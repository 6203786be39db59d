"""The jobs of a run. Each has a name within the run, so whoever goes on with the run finds it again."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from warmbatch.formats.row import Row
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.retry import new_retry, shard_retry
from warmbatch.jobs.records import JobEnd, JobRecord, ModelPin, StoredOptions, TokenLimits, write_job
from warmbatch.jobs.runner.pinning import adopt_pin, require_pin
from warmbatch.jobs.shards import shard_rows_by_text
from warmbatch.recipes.state.records import Run, failure_log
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
        self.job, self.model = job, model


class UsedModel(Record, frozen=True):
    name: str
    pin: ModelPin


class _Entry(Record, frozen=True):
    job: JobRecord
    failures: int  # The run's, until then. With more, the run has been submitted again.


def finished_job(store: Store, run: Run, name: str, model: StepModel, rows: Callable[[], Iterable[Row]]) -> JobRecord:
    """Raises `WaitingForJob` until it has completed."""
    job, pin_key = _current_job(store, run, name, model), f"{run.keys.pins}{digest_of(model)}.json"
    if records.exists(store, keys.end(job.id)):
        records.create_if_absent(store, pin_key, UsedModel(model.name, require_pin(store, job)))
        return job
    if not records.exists(store, keys.manifest(job.id)):
        write_job(store, job)
        if used := records.read(store, pin_key, UsedModel):  # No run mixes two versions of a model.
            adopt_pin(store, job, used.pin)
        shard_retry(store, job) if job.retry else shard_rows_by_text(store, job, rows())
    raise WaitingForJob(job, model)


def jobs_of(store: Store, run: Run) -> Iterator[JobRecord]:
    return (records.require(store, key, _Entry).job for key in store.list(run.keys.jobs))


def models_of(store: Store, run: Run) -> list[UsedModel]:
    used = (records.require(store, key, UsedModel) for key in store.list(run.keys.pins))
    return sorted(used, key=lambda each: each.name)


def _current_job(store: Store, run: Run, name: str, model: StepModel) -> JobRecord:
    failures = failure_log(store, run).next_number()
    log = NumberedLog(store, f"{run.keys.jobs}{name}/", _Entry)
    tail = log.tail()
    job = _new_step_job(run, name, model)
    if last := tail.last:
        end, is_deleted = records.read(store, keys.end(last.job.id), JobEnd), _is_deleted(store, last.job)
        if not is_deleted and (end is None or end.state == "completed"):
            return last.job
        # Without the fleet, whoever is here has run the command again.
        if failures == last.failures and records.exists(store, keys.active_run(run.name, run.id)):
            fate = end.state if end and not is_deleted else "deleted"
            why = f" {end.error}" if end and end.error else ""
            raise WarmbatchError(f"Its job {last.job.id} {'was ' * (fate in ('cancelled', 'deleted'))}{fate}.{why}")
        if not is_deleted:
            job = new_retry(store, last.job, "failed", TokenLimits(), time.time())
    return log.create_if_absent(tail.next_number, _Entry(job, failures)).job


def _is_deleted(store: Store, job: JobRecord) -> bool:
    return records.exists(store, keys.tombstone(job.id))


def _new_step_job(run: Run, name: str, model: StepModel) -> JobRecord:
    now, labels = time.time(), run.terms.labels | {"recipe": run.name, "run": run.id, "step": name}
    return new_job(
        now=now,
        input_name=f"recipe {run.name}",
        model=model.name,
        seed=run.occasion.seed,
        options=StoredOptions(priority=run.terms.priority, labels=labels, revision=model.revision),
    )
