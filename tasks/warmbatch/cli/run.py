"""`warmbatch run`: a whole job on this machine."""

import dataclasses
import os
import time

import typer
import xxhash

from warmbatch.addresses import file_at, store_at
from warmbatch.cli import options
from warmbatch.cli.exits import leave, leave_at_once, on_signal, rows_exit
from warmbatch.cli.files import check_files, one_input, write_statistics
from warmbatch.cli.generate import generate
from warmbatch.cli.report import labelled, show_statistics
from warmbatch.cli.terminal import say
from warmbatch.cli.warm import check_worker_extra, variant_of, warm_up
from warmbatch.cli.worker_flags import WorkerFlags, with_worker_flags
from warmbatch.formats.batch_input import choose_model, read_rows
from warmbatch.formats.lines import LineFile, open_lines
from warmbatch.jobs import records
from warmbatch.jobs.export import export
from warmbatch.jobs.history import Intent, find_or_create_job
from warmbatch.jobs.progress import Survey, end_job, survey
from warmbatch.jobs.records import Job, Limits, Manifest
from warmbatch.jobs.retry import cut_retry
from warmbatch.jobs.sharding import SHARD_ROWS, cut
from warmbatch.jobs.statistics import Effort, statistics
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused, store_errors_refused
from warmbatch_worker.loading.source import Models
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.worker import Worker


@with_worker_flags
def run(
    input: options.Input = None,
    *,
    output: options.Output,
    input_file: options.InputFile = None,
    model: options.Model = None,
    seed: options.Seed = 0,
    max_tokens: options.MaxTokens = None,
    retry: options.Retry = None,
    max_failed: options.MaxFailed = None,
    stats: options.Stats = None,
    store: options.StoreLocation = None,
    shard_rows: options.ShardRows = None,
    flags: WorkerFlags,
    config: options.Config = None,
) -> None:
    """Run a batch on this machine. The same command again resumes it.

    Files and the store may be paths or s3:// addresses.

    Exits with 0 if every row succeeded, 1 if the job could not finish, 2 if it was refused, 3 if some rows failed.
    """
    began = time.perf_counter()
    if retry == "length" and not max_tokens:
        raise Refused("--retry length needs a new limit; add --max-tokens.")
    batch = one_input(input, input_file)
    check_files(batch, output, stats)
    check_worker_extra()
    results = file_at(output)
    settings = flags.settings()
    storage = store_at(results.beside(".warmbatch") if store is None else store)
    with on_signal(leave):
        with open_lines(file_at(batch)) as file:
            name = choose_model(file, model)
            models = flags.find_models(name)
            intent = Intent(
                input_name=file.name,
                input_digest=file.digest(),
                output=xxhash.xxh3_64_hexdigest(os.fsencode(results.identity)),
                model=name,
                model_version=models.main.version,
                dtype=settings.dtype,
                seed=seed,
                shard_rows=shard_rows or SHARD_ROWS,
                limits=Limits(max_tokens, settings.max_model_len),
                retry=retry,
                trust_remote_code=flags.trust_remote_code,
                variant=variant_of(settings, models),
            )
            job, manifest = _prepare(storage, intent, file, only_model=None if model else name)
        if shard_rows not in (None, job.shard_rows):
            say(f"The job is already cut into shards of {job.shard_rows} rows; --shard-rows is for new jobs.")
        found = survey(storage, job, manifest)
        say(_headline(job, manifest, found))
        effort = Effort(prepare_seconds=time.perf_counter() - began)
        worker = _start(models, settings, storage, job) if found.unfinished_shards else None
        warm = time.perf_counter()
        if worker:
            effort.totals = generate(storage, job, manifest, found, worker, max_failed)
            effort.profile, effort.memory, effort.padded_share = worker.profile, worker.memory(), worker.padded_share()
        else:
            end_job(storage, job, found)
        summary = export(storage, job, results)
        effort.run_seconds = time.perf_counter() - warm
        effort.reused_rows = summary.totals.rows - effort.totals.rows
        show_statistics(figures := statistics(job, summary.totals.rows, summary, effort))
        storage.create(keys.statistics(job.id), [figures.to_json()])
        if stats:
            write_statistics(file_at(stats), figures)
        say(labelled("Output", output))
    raise typer.Exit(rows_exit(summary.totals.failed, summary.totals.rows, max_failed))


def _prepare(store: Store, intent: Intent, file: LineFile, only_model: str | None) -> tuple[Job, Manifest]:
    with store_errors_refused():
        job = find_or_create_job(store, intent)
    if manifest := records.read(store, keys.manifest(job.id), Manifest):
        return job, manifest
    return job, cut_retry(store, job) if job.retry else cut(store, job, read_rows(file, job.seed, only_model))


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
