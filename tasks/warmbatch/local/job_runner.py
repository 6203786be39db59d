"""Takes stored jobs through their shards to their end, on one worker of this machine."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog, read_results
from warmbatch.jobs.finalize import end_job, finalize
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.statistics import RunMeasurements
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin
from warmbatch.jobs.runner.isolation import count_attempts
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.jobs.shards import read_shard
from warmbatch.jobs.stop_conditions import has_too_many_failures, tokens_left
from warmbatch.local.copies.worker import Copies
from warmbatch.local.executor import ShardUpdate
from warmbatch.local.observer import Observer, RunningJob
from warmbatch.local.workers.subprocess_worker import SubprocessWorker
from warmbatch.local.workers.worker import Assignment, InProcessWorker, LocalWorker
from warmbatch.local.workers.worker_process import WorkerDied, check_deaths
from warmbatch.models.engine_selection import select_engine
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.options import option_name
from warmbatch_worker.result import Failure
from warmbatch_worker.startup.copies import for_one_copy

log = logging.getLogger(__name__)


@dataclass
class LocalJob:
    """A stored job with its shards, and the model that is to answer it."""

    store: Store
    record: JobRecord
    manifest: Manifest
    models: Models
    measured: RunMeasurements = field(default_factory=RunMeasurements)

    def read_progress(self) -> JobProgress:
        return JobProgress.from_store(self.store, self.record.id, self.manifest)

    def finalize(self) -> None:
        """Store the final status of a job that has ended."""
        finalize(self.store, self.record, time.time(), self.measured)


class LocalJobRunner:
    """Runs one job after another. Its worker starts when the first of them has rows left, and then stays warm.

    The worker runs in this process, unless an earlier run of the job died or failed in a shard that is still
    unfinished. Then it runs in a child process, which is started again until the row to blame has been found.
    Several copies of a model that generates are always child processes.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        cache: Store,
        observer: Observer,
        *,
        token_budget: int | None = None,
        max_failed: float | None = None,
        worker: LocalWorker | None = None,
    ) -> None:
        """`cache` keeps the products of the worker's start-up. `worker` is one that is warm already."""
        self._settings = settings
        self._cache = cache
        self._observer = observer
        self._token_budget = token_budget
        self._max_failed = max_failed
        self._worker = worker
        self._pin: ModelPin | None = None  # The latest among the jobs so far, which are all to have one engine.
        self._was_stopped = False

    def run(self, job: LocalJob, progress: JobProgress, later: Sequence[Models] = ()) -> bool:
        """Run the job's remaining rows and end it. Return False if the token budget ran out first.

        `later` has the weights of the jobs that will follow. Whatever stops the job, running it again resumes it.
        """
        self._pin = read_pin(job.store, job.record) or self._pin
        has_tokens = progress.is_complete or self._run_shards(job, progress, later)
        job.measured.reused_rows = job.manifest.total_rows - job.measured.counters.rows
        if end_job(job.store, job.record, time.time()):
            return True
        if has_tokens:
            raise self._why_unfinished(job)
        job.measured.reused_rows = job.manifest.kept.rows + progress.counters.rows
        return False

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _run_shards(self, job: LocalJob, progress: JobProgress, later: Sequence[Models]) -> bool:
        """Return whether tokens are left. A worker that dies over a shard is started again."""
        deaths = 0
        while not progress.is_complete:
            tokens = tokens_left(self._token_budget, job.manifest, progress.counters)
            if tokens <= 0:
                return False
            shards = list(progress.unfinished_shards())
            attempts = count_attempts(job.store, job.record.id)
            worker = self._ready_worker(job, later, has_failed_before=any(shard in attempts for shard in shards))
            running = RunningJob(job.manifest.rows, progress.counters, worker.stop)
            try:
                has_tokens = self._assign(job, Assignment(job.record, job.manifest, shards, tokens), worker, running)
                if running.is_stopped:
                    return tokens > running.computed.tokens
                if has_tokens and count_attempts(job.store, job.record.id) == attempts:  # Then no shard was left.
                    return True
            except WorkerDied as death:
                if count_attempts(job.store, job.record.id) == attempts:  # Then no row is to blame.
                    raise
                deaths = 1 if running.computed.succeeded else deaths + 1
                check_deaths(deaths, death)
                log.info(f"{death} Starting it again, to find out whether a row is the cause.")
            progress = job.read_progress()
        return True

    def _ready_worker(self, job: LocalJob, later: Sequence[Models], has_failed_before: bool) -> LocalWorker:
        if self._worker is None:
            self._worker = self._new_worker(job, has_failed_before)
        if not self._worker.is_warm:
            log.info(f"Loading {job.record.model}; a first start also downloads it and compiles the kernels.")
        with self._observer.loading_model():
            self._worker.load(job.models, list(later))
        return self._worker

    def _new_worker(self, job: LocalJob, has_failed_before: bool) -> LocalWorker:
        with self._observer.loading_model():
            settings, note = select_engine(job.models, for_one_copy(job.models, self._settings), self._cache, self._pin)
            if note:
                log.info(note)
            if settings.separate_copies > 1:
                return Copies(settings, self._cache)
        if not has_failed_before:
            return InProcessWorker(settings, self._cache, self._observer.on_rank_lost)
        log.info("An earlier run died or failed in the middle of this job, so the model gets a process of its own.")
        return SubprocessWorker(settings, self._cache)

    def _assign(self, job: LocalJob, assignment: Assignment, worker: LocalWorker, running: RunningJob) -> bool:
        def on_update(update: ShardUpdate) -> None:
            running.add(update)
            self._observer.on_update(running)
            if has_too_many_failures(self._max_failed, job.manifest, running.counters):
                running.stop()

        measured = job.measured
        try:
            with self._observer.running(running):
                try:
                    report = worker.run(job.store, assignment, on_update)
                except WorkerDied:
                    if running.is_stopped:  # As when a service manager signals both processes.
                        return True
                    raise
        finally:
            measured.counters += running.computed
            measured.run_seconds += running.seconds
            self._was_stopped = running.is_stopped
        measured.profile = report.profile
        measured.memory = report.memory
        measured.padded_share = report.padded_share
        return not report.is_out_of_tokens

    def _why_unfinished(self, job: LocalJob) -> WarmbatchError:
        failed = job.read_progress().counters.failed
        rows = job.manifest.total_rows
        if self._max_failed is None or failed / rows <= self._max_failed:
            if self._was_stopped:
                return WarmbatchError(f"Job {job.record.id} was stopped; run it again to resume it.")
            return WarmbatchError(
                f"The shards of job {job.record.id} lack rows that its manifest counts; start afresh in another "
                f"{option_name('store')}."
            )
        row, failure = _first_failure(job)
        example = f"{format_of_job(job.record).row_terms.unit} {row.line}: {failure.message.rstrip('.')}"
        return WarmbatchError(
            f"Stopped early: {failed:,} of {rows:,} rows failed, more than {option_name('max_failed')} allows "
            f"({example}); fix the input, or run again without that limit to finish the rest."
        )


def _first_failure(job: LocalJob) -> tuple[Row, Failure]:
    """Return a failed row of a job that has one."""
    job_id = job.record.id
    for shard in range(len(job.manifest.shard_rows)):
        chunks = ChunkLog(job.store, job_id, shard)
        if chunks.counters.failed:
            results = read_results(job.store, job_id, shard, chunks.length)
            for row in read_shard(job.store, job_id, shard):
                if isinstance(result := results.get(row.index), Failure):
                    return row, result
    raise AssertionError("no row has failed")
