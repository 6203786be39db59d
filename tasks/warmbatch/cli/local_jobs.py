"""The jobs of one `run`, on one worker that starts when the first of them needs it."""

import math
import time
from dataclasses import dataclass, field, replace

from warmbatch.cli.exits import leave_at_once, on_signal
from warmbatch.cli.generate import generate
from warmbatch.cli.output.terminal import print_message
from warmbatch.jobs.create.inputs import shard_input
from warmbatch.jobs.create.resume import Intent, find_or_create_job
from warmbatch.jobs.create.retry import shard_retry
from warmbatch.jobs.create.reuse import reusable_pin
from warmbatch.jobs.formats.base import Input
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.statistics import RunMeasurements, Statistics, build_statistics
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.progress.survey import end_job
from warmbatch.jobs.records import FORMAT, JobRecord, Manifest
from warmbatch.models.resolve import warm_up
from warmbatch.notes import note
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import store_errors_refused
from warmbatch_worker.loading.source import Models
from warmbatch_worker.worker import Worker


@dataclass
class LocalJob:
    job: JobRecord
    manifest: Manifest
    models: Models
    found: JobProgress  # Before this command ran anything.
    effort: RunMeasurements = field(default_factory=RunMeasurements)
    is_whole: bool = False

    @property
    def headline(self) -> str:
        job, done = self.job, self.found.totals.rows
        if self.found.is_complete:
            return f"Job {job.id} has no rows left to run."
        rows = f"{self.manifest.rows:,} rows" + (" to retry" if job.retry else "")
        return f"Job {job.id}: {rows} on {job.model}" + (f", {done:,} of them already done." if done else ".")

    def statistics(self, summary: ResultSummary) -> Statistics:
        earlier = self.manifest.kept.rows + self.found.totals.rows
        reused = summary.totals.rows - self.effort.totals.rows if self.is_whole else earlier
        effort = replace(self.effort, reused_rows=reused)
        return build_statistics(self.job, summary.totals.rows, summary, effort, self.manifest.notes)


def prepare(store: Store, intent: Intent, models: Models, source: Input, reuse: str | None) -> LocalJob:
    with store_errors_refused():
        if reuse:
            dtype = None if intent.dtype == "auto" else intent.dtype
            reusable_pin(store, reuse, keys.DEFAULT_TEAM, model=intent.model, version=intent.model_version, dtype=dtype)
        job = find_or_create_job(store, intent)
    if (manifest := records.read(store, keys.manifest(job.id), Manifest)) is None:
        manifest = shard_retry(store, job) if job.retry else shard_input(store, job, source)
    elif reuse not in (None, job.id) and not manifest.reused.rows:
        print_message("The job has already begun without reused rows; --reuse is for new jobs.")
    if job.format < FORMAT:
        note(
            f"An earlier release made the prompts of job {job.id}, and they stay as they were. For this release's "
            "corrections, use another --store."
        )
    for text in manifest.notes:  # A command that resumes the job does not read its rows again.
        note(text)
    return LocalJob(job, manifest, models, JobProgress.from_store(store, job.id, manifest))


def run_all(
    store: Store, jobs: list[LocalJob], settings: WorkerSettings, token_budget: int | None, max_failed: float | None
) -> None:
    worker: Worker | None = None
    for at, local in enumerate(jobs):
        job, manifest, found, effort = local.job, local.manifest, local.found, local.effort
        print_message(local.headline)
        tokens_left = (token_budget or math.inf) - (found.totals - manifest.reused).tokens
        if found.is_complete:
            end_job(store, job, found)
        elif tokens_left > 0:
            with on_signal(leave_at_once):
                worker = _with_weights_of(local, worker) if worker else _start(store, settings, *jobs[at:])
            worker.tokens_left, warm = tokens_left, time.perf_counter()
            effort.totals = generate(store, job, manifest, found, worker, max_failed)
            effort.profile, effort.memory, effort.padded_share = worker.profile, worker.memory(), worker.padded_share()
            effort.run_seconds = time.perf_counter() - warm
        local.is_whole = records.exists(store, keys.end(job.id))


def _start(store: Store, settings: WorkerSettings, first: LocalJob, *later: LocalJob) -> Worker:
    print_message("Loading the model; a first start also downloads it and compiles the kernels.")
    worker = warm_up(first.models, replace(settings, max_model_len=first.job.limits.max_model_len), store)
    for local in later:  # Now, and not hours later.
        worker.swapper.check(local.models)
    return worker


def _with_weights_of(local: LocalJob, worker: Worker) -> Worker:
    worker.restart()
    worker.take_weights(local.models)
    return worker
