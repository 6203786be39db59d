"""Runs a whole job on this machine, from its input to its output. `warmbatch run` is a call of `run_job`."""

import logging
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Annotated

from warmbatch.errors import store_errors_refused
from warmbatch.formats.openai.writer import NEVER_RUN
from warmbatch.jobs.create.history import History
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.resume import find_or_create_job, job_fingerprint
from warmbatch.jobs.create.retry import shard_retry
from warmbatch.jobs.create.reuse import reusable_pin
from warmbatch.jobs.formats.base import Input
from warmbatch.jobs.formats.registry import format_for_options, format_of_job
from warmbatch.jobs.formats.table import TABLE
from warmbatch.jobs.options import JobOptions, Text
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.statistics import CheckpointStatistics, Statistics, build_statistics
from warmbatch.jobs.records import FORMAT, JobRecord, Manifest, RetryKind, StoredOptions, TokenLimits
from warmbatch.jobs.results.statistics_file import check_statistics_file, named_outputs, write_statistics
from warmbatch.local.job_runner import LocalJob, LocalJobRunner
from warmbatch.local.observer import SILENT, Observer
from warmbatch.local.warm_model import WarmModel
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notes import collecting_notes, note
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import store_at
from warmbatch.storage.files.base import File
from warmbatch.storage.overwrites import NamedPath, check_overwrites, model_files
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch.wording import row_count
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.fingerprint import is_variant_for, pinned_settings, run_digest
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option, as_keyword, default_spelling, option_name, option_set_to
from warmbatch_worker.result import Failure
from warmbatch_worker.startup_cache import digest_of

log = logging.getLogger(__name__)

_OVER_BUDGET = Failure(f"{NEVER_RUN}expired", "The token budget was spent before this row had an answer.")
_NO_OUTPUT = "no output"  # It is no file's identity.


class LocalInputOptions(JobOptions):
    """The options that `run` and `plan` share."""

    no_reuse: Annotated[bool, Option("Compute every row again, although an earlier run has answered it.")] = False

    def history(self, store: Store, output: str, models: Models, settings: WorkerSettings) -> History:
        """Return the jobs that have written this output with a model that answers alike."""
        if self.no_reuse and self.reuse:
            raise Refused(f"{option_name('reuse')} and {option_name('no_reuse')} cannot be combined; leave one out.")
        main = models.main
        model = main.name, main.version, main.trust_remote_code, settings.dtype, run_digest(settings, models)
        return History(store, output, digest_of(model), settings.engine)

    def check_reuse(self, store: Store, name: str, models: Models, settings: WorkerSettings) -> None:
        """Refuse a job that was named for reuse, if its answers are not this model's."""
        if self.reuse:
            pin = reusable_pin(
                store,
                self.reuse,
                keys.DEFAULT_TEAM,
                model=name,
                version=models.main.version,
                dtype=None if settings.dtype == "auto" else settings.dtype,
                adapters=models.adapter_names,
            )
            is_alike = settings.engine in ("auto", pin.engine) and pin.settings in (
                None,
                pinned_settings(settings, models),
            )
            if not is_alike or not is_variant_for(pin.variant, settings, models):
                had = ", ".join(filter(None, [f"the {pin.engine} engine", pin.settings, pin.variant]))
                raise Refused(
                    f"Job {self.reuse} was answered with other settings ({had}), so its answers could differ; use "
                    f"those, or leave out {option_name('reuse')}."
                )


class LocalJobOptions(LocalInputOptions):
    """The options of a job on this machine."""

    retry: Annotated[
        RetryKind | None, Option("Retry only the rows that failed, or those cut off at their token limit.")
    ] = None
    checkpoints: Annotated[
        list[Text] | None,
        Option(
            "For a table: answer with these weights too, in the same worker.",
            metavar="NAME",
            cli_name="checkpoint",
            one_per_line=True,
            changes_answers=True,
        ),
    ] = None


@dataclass(frozen=True)
class LocalResult:
    statistics: list[Statistics]  # Of the job, or of each checkpoint's job.
    is_complete: bool  # False if the token budget ran out. The output then has an error for each row that is left.
    jobs: list[LocalJob]

    def export(self, output: str) -> None:
        """Write the results of the one job once more, to another output."""
        (job,) = self.jobs
        placeholder = None if self.is_complete else _OVER_BUDGET
        format_of_job(job.record).export(job.store, job.record, output, placeholder=placeholder)


@default_spelling(as_keyword)
def run_job(
    input: str | File,
    output: str,
    options: LocalJobOptions,
    worker_options: WorkerOptions,
    *,
    store: str | None = None,
    stats: str | None = None,
    observer: Observer = SILENT,
    warm_model: WarmModel | None = None,
    is_scratch: bool = False,
) -> LocalResult:
    """Answer every row of the input and write the output. Calling it again with the same arguments resumes the job.

    `store` keeps the job, and is beside the output by default. `stats` names a file for the statistics.
    With `warm_model`, which must be the one that the options name, no model is loaded, and the rows that it has
    answered without an output are reused too. `is_scratch` says that the output stands in for none.
    """
    began = time.perf_counter()
    options = options.model_copy(update={"adapters": worker_options.adapter_names})
    if options.retry == "length" and not options.max_tokens:
        raise Refused(f"{option_set_to('retry', 'length')} needs a new limit; add {option_name('max_tokens')}.")
    if options.retry and options.no_reuse:
        raise Refused(f"{option_name('retry')} and {option_name('no_reuse')} cannot be combined; leave one out.")
    job_format = format_for_options(options)
    job_format.check_options(options)
    checkpoints = _checkpoints(options, worker_options)
    place = job_format.check_output(output).place
    check_statistics_file(stats)
    outputs = named_outputs(output, stats)
    check_overwrites(outputs, [NamedPath("the input", input)] if isinstance(input, str) else [], store)
    check_worker_extra()
    settings = worker_options.settings(takes_new_weights=len(checkpoints) > 1)
    job_store = store_at(place.beside(DEFAULT_STORE) if store is None else store)

    with collecting_notes(), open_input(input, options, checkpoints[0] if checkpoints else options.model) as source:
        check_overwrites(outputs, model_files("the model", source.model))  # The rows may name it.
        source.check_fits_output(output)
        settings = replace(settings, task=source.task)
        found = {source.model: warm_model.models if warm_model else worker_options.find_models(source.model)}
        for name in checkpoints[1:]:
            found[name] = replace(worker_options, revision=None).find_models(name)
        creator = _JobCreator(
            store=job_store,
            source=source,
            output=_NO_OUTPUT if is_scratch else place.identity,
            options=options,
            settings=settings,
            models_store=warm_model.store if warm_model else None,
        )
        jobs = [creator.find_or_create(name, models) for name, models in found.items()]
    jobs[0].measured.prepare_seconds = time.perf_counter() - began

    settings = replace(settings, max_model_len=jobs[0].record.limits.max_model_len)  # A retry has its parent's.
    is_complete = _run_all(jobs, settings, options, observer, warm_model)
    statistics = _export(jobs, output, options, is_complete)
    if is_complete:
        for job in jobs:
            job.finalize()
    if stats:
        write_statistics(stats, CheckpointStatistics(statistics) if checkpoints else statistics[0])
    return LocalResult(statistics, is_complete, jobs)


def _checkpoints(options: LocalJobOptions, worker_options: WorkerOptions) -> list[str]:
    """Return the names of all the weights to compare, or none if the job has one model."""
    if not options.checkpoints:
        return []
    names = [options.model, *options.checkpoints] if options.model else options.checkpoints
    if format_for_options(options) is not TABLE or options.encoder_task:
        kinds = f"{option_name('prompt')}, {option_name('messages')} or {option_name('score')}"
        raise Refused(f"{option_name('checkpoints')} compares answers in one table; add {kinds}.")
    if options.token_budget:
        raise Refused(
            f"{option_name('token_budget')} would leave some checkpoints without answers; "
            f"use {option_name('limit')} instead."
        )
    if worker_options.revision and not options.model:
        raise Refused(
            f"{option_name('revision')} is for {option_name('model')}, and not for checkpoints; leave it out."
        )
    for name in names:
        if names.count(name) > 1:
            raise Refused(f"The checkpoint {name} is named twice; leave one out.")
    return names


@dataclass(frozen=True)
class _JobCreator:
    """Finds or stores the job that answers one input with a given model."""

    store: Store
    source: Input
    output: str
    options: LocalJobOptions
    settings: WorkerSettings
    models_store: Store | None  # That of a warm model.

    def find_or_create(self, name: str, models: Models) -> LocalJob:
        history = self.options.history(self.store, self.output, models, self.settings)
        with store_errors_refused():
            job = self._find_or_create_record(name, models)
        manifest = records.read(self.store, keys.manifest(job.id), Manifest)
        if manifest is None and job.retry:
            manifest = shard_retry(self.store, job)
        elif manifest is None:
            histories = [history]
            if self.models_store:
                histories.append(self.options.history(self.models_store, _NO_OUTPUT, models, self.settings))
            manifest = shard_input(self.store, job, self.source, histories=() if self.options.no_reuse else histories)
        elif self.options.reuse not in (None, job.id) and not manifest.reused.rows:
            log.info(f"The job has already begun without reused rows; {option_name('reuse')} is for new jobs.")
        history.add(job)
        if "shard_rows" in self.options.model_fields_set and self.options.shard_rows != job.shard_rows:
            log.info(
                f"The job is already cut into shards of {job.shard_rows} rows; "
                f"{option_name('shard_rows')} is for new jobs."
            )
        if job.format < FORMAT:
            note(
                f"An earlier release made the prompts of job {job.id}, and they stay as they were. For this release's "
                f"corrections, use another {option_name('store')}."
            )
        for text in manifest.notes:  # A run that resumes the job does not read its rows again.
            note(text)
        return LocalJob(store=self.store, record=job, manifest=manifest, models=models)

    def _find_or_create_record(self, name: str, models: Models) -> JobRecord:
        options = self.options
        settings = self.settings
        options.check_reuse(self.store, name, models, settings)
        job = new_job(
            now=time.time(),
            input_name=self.source.name,
            model=name,
            model_version=models.main.version,
            seed=options.seed,
            shard_rows=options.shard_rows,
            limits=TokenLimits(max_tokens=options.max_tokens, max_model_len=settings.max_model_len),
            options=StoredOptions(
                adapters=list(models.adapter_names), allowed_media_domains=options.allowed_media_domains
            ),
            input_digest=self.source.digest_with_images,
            prompt_spec=self.source.prompt_spec,
            endpoint=self.source.endpoint,
        )
        fingerprint = job_fingerprint(
            job,
            dtype=settings.dtype,
            trust_remote_code=models.main.trust_remote_code,
            settings_digest=run_digest(settings, models),
        )
        return find_or_create_job(
            self.store, job, fingerprint, self.output, options.retry, settings.engine, options.no_reuse
        )


def _run_all(
    jobs: list[LocalJob],
    settings: WorkerSettings,
    options: LocalJobOptions,
    observer: Observer,
    warm_model: WarmModel | None,
) -> bool:
    """Run the jobs in turn on one worker. Return False if the token budget ran out."""
    runner = LocalJobRunner(
        settings,
        jobs[0].store,
        observer,
        token_budget=options.token_budget,
        max_failed=options.max_failed,
        worker=warm_model.worker if warm_model else None,
    )
    with nullcontext() if warm_model else closing(runner):
        for position, job in enumerate(jobs):
            progress = job.read_progress()
            log.info(_headline(job, progress))
            if not runner.run(job, progress, later=[each.models for each in jobs[position + 1 :]]):
                return False
    return True


def _headline(job: LocalJob, progress: JobProgress) -> str:
    record = job.record
    reused = job.manifest.reused.rows
    kept = f" It keeps {reused:,} unchanged {'row' if reused == 1 else 'rows'} of earlier runs." if reused else ""
    if progress.is_complete:
        return f"Job {record.id} has no rows left to run.{kept}"
    rows = f"{row_count(job.manifest.rows)} to retry" if record.retry else row_count(job.manifest.rows)
    done = f", {progress.counters.rows:,} of them already done" if progress.counters.rows > reused else ""
    return f"Job {record.id}: {rows} on {record.model}{done}.{kept}"


def _export(jobs: list[LocalJob], output: str, options: LocalJobOptions, is_complete: bool) -> list[Statistics]:
    """Write the output, and return each job's statistics with the times of this run."""
    began = time.perf_counter()
    last = jobs[-1]
    if options.checkpoints:
        job_records = [job.record for job in jobs]
        summaries = TABLE.export_checkpoints(last.store, job_records, output, formula_guard=options.formula_guard)
    else:
        placeholder = None if is_complete else _OVER_BUDGET
        summary = format_of_job(last.record).export(
            last.store, last.record, output, formula_guard=options.formula_guard, placeholder=placeholder
        )
        summaries = [summary]
    last.measured.run_seconds += time.perf_counter() - began
    return [
        build_statistics(job.record, summary.counters.rows, summary, job.measured, job.manifest.notes)
        for job, summary in zip(jobs, summaries, strict=True)
    ]
