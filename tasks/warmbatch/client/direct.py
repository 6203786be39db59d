"""The backend that uses the store and Redis with their credentials. It reaches the jobs of all teams."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.fleet import control, submission
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RetryOptions, SubmitOptions, UsageOptions
from warmbatch.fleet.redis.registry import WorkerInfo, read_workers
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.status import read_status
from warmbatch.jobs.create.idempotency import find_job_by_key
from warmbatch.jobs.formats.given_rows import Rows
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord, Manifest, find_job, read_job
from warmbatch.jobs.results.objects import Result
from warmbatch.jobs.usage import UsageLine, usage_report
from warmbatch.models.published_weights import publish
from warmbatch.notes import note
from warmbatch.recipes.state.lookup import latest_dataset
from warmbatch.storage import keys, records
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

log = logging.getLogger(__name__)


class DirectBackend:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def cache(self) -> StateCache | None:
        return self._connection.cache

    def submit(self, input: str | Rows, options: SubmitOptions) -> str:
        with self._connection.submitting() as (store, cache):
            job = submission.submit(store, cache, input, options)
        for text in records.require(store, keys.manifest(job.id), Manifest).notes:
            note(text)
        return job.id

    def find(self, key: str) -> str | None:
        job = find_job_by_key(self._connection.store, key)
        return job.id if job else None

    def jobs(self, labels: Mapping[str, str]) -> Iterator[Status]:
        store = self._connection.store
        cache = self.cache

        def status(job_id: str) -> Status | None:
            try:
                job = find_job(store, job_id)
                return read_status(store, cache, job) if job and labels.items() <= job.options.labels.items() else None
            except (CorruptRecord, Refused) as error:
                log.warning(f"Skipping a job: {error}")
                return None

        return filter(None, in_parallel(status, store.folders(keys.JOBS), 8))

    def latest_dataset(self, recipe: str) -> str | None:
        return latest_dataset(self._connection.store, recipe)

    def publish_weights(self, model: str, weights: str | Mapping[str, Any]) -> str:
        return publish(self._connection.prepared_store(), model, weights)

    def workers(self) -> list[WorkerInfo]:
        with self._connection.required_cache() as cache:
            return read_workers(cache.redis, cache.fleet if self._connection.has_store else None, cache.now())

    def usage(self, options: UsageOptions) -> list[UsageLine]:
        store = self._connection.store
        teams = [options.team] if options.team else store.folders(keys.TEAMS)
        since, until = options.since or "", options.until or "9999"
        return [
            line for team in teams for line in usage_report(store, team, label=options.label, since=since, until=until)
        ]

    def status(self, job_id: str) -> Status:
        return read_status(self._connection.store, self.cache, self._job(job_id))

    def results(self, job_id: str) -> Iterator[Result]:
        job = self._job(job_id)
        return format_of_job(job).results(self._connection.store, job)

    def save(self, job_id: str, output: str, formula_guard: bool) -> int:
        job = self._job(job_id)
        check_overwrites([NamedPath(option_name("output"), output)], store=str(self._connection.store))
        job_format = format_of_job(job)
        job_format.check_output(output)
        formula_guard = formula_guard and job.options.formula_guard
        return job_format.export(self._connection.store, job, output, formula_guard=formula_guard).counters.rows

    def set_paused(self, job_id: str, paused: bool) -> None:
        control.set_paused(self._connection, self._job(job_id), paused)

    def cancel(self, job_id: str) -> None:
        control.cancel(self._connection, self._job(job_id))

    def retry(self, job_id: str, options: RetryOptions) -> str:
        with self._connection.submitting() as (store, cache):
            return submission.submit_retry(store, cache, self._job(job_id), options).id

    def delete(self, job_id: str, with_retries: bool) -> None:
        control.delete(self._connection, job_id, with_retries)

    def _job(self, job_id: str) -> JobRecord:
        return read_job(self._connection.store, job_id)
