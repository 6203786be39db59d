"""`warmbatch run`: a whole job on this machine."""

import dataclasses
import math
import os
import time

import typer
import xxhash

from warmbatch.addresses import file_at, store_at
from warmbatch.cli import options
from warmbatch.cli.exits import leave, leave_at_once, on_signal, rows_exit
from warmbatch.cli.files import check_files, one_input, write_statistics
from warmbatch.cli.generate import generate
from warmbatch.cli.input_flags import InputFlags, with_input_flags
from warmbatch.cli.report import labelled, show_statistics
from warmbatch.cli.terminal import say
from warmbatch.cli.warm import check_worker_extra, variant_of, warm_up
from warmbatch.cli.worker_flags import WorkerFlags, with_worker_flags
from warmbatch.formats.batch_output import NEVER_RUN
from warmbatch.jobs import records
from warmbatch.jobs.export import export, output_at
from warmbatch.jobs.history import Intent, find_or_create_job
from warmbatch.jobs.inputs import Input, open_input
from warmbatch.jobs.progress import Survey, end_job, survey
from warmbatch.jobs.records import Job, Limits, Manifest
from warmbatch.jobs.retry import cut_retry
from warmbatch.jobs.reuse import reusable_pin
from warmbatch.jobs.sharding import SHARD_ROWS
from warmbatch.jobs.statistics import Effort, statistics
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError, store_errors_refused
from warmbatch_worker.loading.source import Models
from warmbatch_worker.result import Failure
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.worker import Worker

_OVER_BUDGET = Failure(f"{NEVER_RUN}expired", "The token budget was spent before this row had an answer.")


@with_input_flags
@with_worker_flags
def run(
    input: options.Input = None,
    *,
    output: options.Output,
    input_file: options.InputFile = None,
    model: options.Model = None,
    seed: options.Seed = 0,
    asked: InputFlags,
    retry: options.Retry = None,
    max_failed: options.MaxFailed = None,
    stats: options.Stats = None,
    store: options.StoreLocation = None,
    shard_rows: options.ShardRows = None,
    flags: WorkerFlags,
    config: options.Config = None,
) -> None:
    """Run a Batch file or a table on this machine. The same command again resumes it.

    Files and the store may be paths or s3:// addresses.

    Exits with 0 if every row succeeded, 1 if the job could not finish, 2 if it was refused, 3 if some rows failed.
    """
    began, wishes = time.perf_counter(), asked.options()
    if retry == "length" and not wishes.max_tokens:
        raise Refused("--retry length needs a new limit; add --max-tokens.")
    address = one_input(input, input_file)
    check_files(address, output, stats, wishes.is_table)
    check_worker_extra()
    results, settings = output_at(output, wishes.is_table), flags.settings()
    storage = store_at(results.beside(".warmbatch") if store is None else store)
    with on_signal(leave):
        with open_input(address, wishes, model) as source:
            models, settings = flags.find_models(source.model), dataclasses.replace(settings, task=source.task)
            intent = Intent(
                input_name=source.name,
                input_digest=source.digest,
                output=xxhash.xxh3_64_hexdigest(os.fsencode(results.identity)),
                model=source.model,
                model_version=models.main.version,
                dtype=settings.dtype,
                seed=seed,
                shard_rows=shard_rows or SHARD_ROWS,
                limits=Limits(wishes.max_tokens, settings.max_model_len),
                retry=retry,
                trust_remote_code=flags.trust_remote_code,
                variant=variant_of(settings, models),
                question=source.question,
            )
            job, manifest = _prepare(storage, intent, source, wishes.reuse)
        if shard_rows not in (None, job.shard_rows):
            say(f"The job is already cut into shards of {job.shard_rows} rows; --shard-rows is for new jobs.")
        found = survey(storage, job, manifest)
        say(_headline(job, manifest, found))
        effort = Effort(prepare_seconds=time.perf_counter() - began)
        tokens_left = (wishes.token_budget or math.inf) - (found.totals - manifest.reused).tokens
        worker = _start(models, settings, storage, job) if found.unfinished_shards and tokens_left > 0 else None
        warm = time.perf_counter()
        if worker:
            worker.tokens_left = tokens_left
            effort.totals = generate(storage, job, manifest, found, worker, max_failed)
            effort.profile, effort.memory, effort.padded_share = worker.profile, worker.memory(), worker.padded_share()
        elif not found.unfinished_shards:
            end_job(storage, job, found)
        is_whole = records.exists(storage, keys.end(job.id))
        summary = export(storage, job, results, wishes.formula_guard, None if is_whole else _OVER_BUDGET)
        effort.run_seconds = time.perf_counter() - warm
        effort.reused_rows = (
            summary.totals.rows - effort.totals.rows if is_whole else manifest.kept.rows + found.totals.rows
        )
        show_statistics(figures := statistics(job, summary.totals.rows, summary, effort))
        if is_whole:
            storage.create(keys.statistics(job.id), [figures.to_json()])
        if stats:
            write_statistics(file_at(stats), figures)
        say(labelled("Output", output))
    if not is_whole:
        raise WarmbatchError(
            "The token budget is spent. The output has the finished rows; a larger one resumes the job."
        )
    raise typer.Exit(rows_exit(summary.totals.failed, summary.totals.rows, max_failed))


def _prepare(store: Store, intent: Intent, source: Input, reuse: str | None) -> tuple[Job, Manifest]:
    with store_errors_refused():
        if reuse:
            dtype = None if intent.dtype == "auto" else intent.dtype
            reusable_pin(store, reuse, model=intent.model, version=intent.model_version, dtype=dtype)
        job = find_or_create_job(store, intent)
    if manifest := records.read(store, keys.manifest(job.id), Manifest):
        if reuse not in (None, job.id) and not manifest.reused.rows:
            say("The job has already begun without reused rows; --reuse is for new jobs.")
        return job, manifest
    return job, cut_retry(store, job) if job.retry else source.cut(store, job)


def _headline(job: Job, manifest: Manifest, found: Survey) -> str:
    if not found.unfinished_shards:
        return f"Job {job.id} has no rows left to run."
    rows = f"{manifest.rows:,} rows" + (" to retry" if job.retry else "")
    stored = f", {found.totals.rows:,} of them already done" if found.totals.rows else ""
    return f"Job {job.id}: {rows} on {job.model}{stored}."


def _start(models: Models, settings: WorkerSettings, store: Store, job: Job) -> Worker:
    say("Loading the model; a first start also downloads it and compiles the kernels.")
    with on_signal(leave_at_once):
        return warm_up(models, dataclasses.replace(settings, max_model_len=job.limits.max_model_len), store)
