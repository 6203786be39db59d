"""`warmbatch run`: a whole job on this machine."""

import dataclasses
import importlib.util
import json
import time
from pathlib import Path

import typer

from warmbatch.cli import options
from warmbatch.cli.exits import Exit, leave, leave_at_once, on_signal
from warmbatch.cli.progress import Progress
from warmbatch.cli.report import show_statistics
from warmbatch.cli.terminal import say
from warmbatch.files import check_writable, replace_whole
from warmbatch.formats.batch_input import named_model, read_rows
from warmbatch.formats.lines import LineFile, open_lines
from warmbatch.jobs import records
from warmbatch.jobs.export import check_output, export
from warmbatch.jobs.history import Intent, find_or_create_job
from warmbatch.jobs.local import run_locally
from warmbatch.jobs.progress import Survey, end_if_complete, first_failure, survey
from warmbatch.jobs.records import Job, Limits, Manifest
from warmbatch.jobs.retry import cut_retry
from warmbatch.jobs.sharding import cut
from warmbatch.jobs.statistics import Effort, statistics
from warmbatch.jobs.totals import Totals
from warmbatch.store import keys
from warmbatch.store.base import Store, StoreError
from warmbatch.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.loading.source import ModelSource, find_model
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.startup import start_worker
from warmbatch_worker.worker import Worker

_SHARD_ROWS = 1000
_WORTH_STOPPING_ROWS = 100  # With fewer rows left, a whole output is worth more than the time saved.


def run(
    input: options.Input = None,
    *,
    output: options.Output,
    input_file: options.InputFile = None,
    model: options.Model = None,
    revision: options.Revision = None,
    token: options.Token = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    max_tokens: options.MaxTokens = None,
    retry: options.Retry = None,
    max_failed: options.MaxFailed = None,
    stats: options.Stats = None,
    store: options.StoreLocation = None,
    shard_rows: options.ShardRows = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    engine: options.Engine = "auto",
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: options.MaxNumSeqs = WorkerSettings.max_num_seqs,
    max_num_batched_tokens: options.MaxNumBatchedTokens = None,
    kv_cache_memory_bytes: options.KvCacheMemoryBytes = None,
    threads: options.Threads = None,
    config: options.Config = None,
) -> None:
    """Run a batch on this machine. The same command again resumes it.

    Exits with 0 if every row succeeded, 1 if the job could not finish, 2 if it was refused, 3 if some rows failed.
    """
    began = time.perf_counter()
    if retry == "length" and not max_tokens:
        raise Refused("--retry length needs a new limit; add --max-tokens.")
    input = _check_paths(input, input_file, output, stats)
    directory = DirectoryStore(store or output.parent / ".warmbatch")
    with on_signal(leave):
        with open_lines(input) as file:
            name = _model_name(file, model)
            source = find_model(name, revision, token, trust_remote_code)
            limits, size = Limits(max_tokens, max_model_len), shard_rows or _SHARD_ROWS
            intent = Intent(
                file.name, file.digest(), name, source.version, dtype, seed, size, limits, retry, trust_remote_code
            )
            job, manifest = _prepare(directory, intent, file, only_model=None if model else name)
        if shard_rows not in (None, job.shard_rows):
            say(f"The job is already cut into shards of {job.shard_rows} rows; --shard-rows is for new jobs.")
        found = survey(directory, job, manifest)
        say(_headline(job, manifest, found))
        effort = Effort(prepare_seconds=time.perf_counter() - began)
        if found.unfinished_shards:
            settings = WorkerSettings(
                device,
                dtype,
                engine,
                job.limits.max_model_len,
                max_num_seqs,
                max_num_batched_tokens,
                kv_cache_memory_bytes,
                threads,
            )
            worker = _start(source, settings)
            began = time.perf_counter()
            totals = _generate(directory, job, manifest, found, worker, max_failed)
            effort = dataclasses.replace(effort, totals=totals, profile=worker.profile, memory=worker.memory())
        else:
            end_if_complete(directory, job, manifest)
        summary = export(directory, job, output)
        effort.run_seconds = time.perf_counter() - began
        _report(directory, job, statistics(job, summary, effort), stats)
        say(f"{'Output':<13}{output}")
    tolerated = summary.totals.failed / summary.totals.rows <= (max_failed or 0)
    raise typer.Exit(Exit.SUCCEEDED if tolerated else Exit.ROWS_FAILED)


def _check_paths(argument: Path | None, flag: Path | None, output: Path, stats: Path | None) -> Path:
    input = argument or flag
    if input is None or (argument and flag):
        raise Refused("Name the input once, as in: warmbatch run batch.jsonl -o out.jsonl")
    check_output(output)
    if stats:
        check_writable(stats, "--stats")
    paths = [path.resolve() for path in (input, output, stats) if path]
    if len(set(paths)) < len(paths):
        raise Refused("The input, --output and --stats must be different files, or one would overwrite another.")
    return input


def _model_name(file: LineFile, chosen: str | None) -> str:
    in_rows = named_model(file)
    if not (name := chosen or in_rows):
        raise Refused(f"No row of {file.name} names a model; pass --model.")
    if in_rows not in (None, name):
        say(f"Rows name the model {in_rows}; --model answers them with {name}.")
    if missing := [package for package in ("torch", "transformers", "numba") if not importlib.util.find_spec(package)]:
        raise Refused(f'Running a model needs {missing[0]}; install warmbatch with its extra: pip install ".[worker]"')
    return name


def _prepare(store: DirectoryStore, intent: Intent, file: LineFile, only_model: str | None) -> tuple[Job, Manifest]:
    store.sweep()
    try:
        job = find_or_create_job(store, intent)
    except StoreError as error:
        raise Refused(str(error)) from error
    if manifest := records.read(store, keys.manifest(job.id), Manifest):
        return job, manifest
    return job, cut_retry(store, job) if job.retry else cut(store, job, read_rows(file, job.seed, only_model))


def _headline(job: Job, manifest: Manifest, found: Survey) -> str:
    rows = f"{manifest.rows:,} rows" + (" to retry" if job.retry else "")
    stored = f", {found.totals.rows:,} of them already done" if found.totals.rows else ""
    return f"Job {job.id}: {rows} on {job.model}{stored}."


def _start(source: ModelSource, settings: WorkerSettings) -> Worker:
    say("Loading the model; a first start also downloads it and compiles the kernels.")
    with on_signal(leave_at_once):
        return start_worker(source, settings)


def _generate(
    store: Store, job: Job, manifest: Manifest, found: Survey, worker: Worker, max_failed: float | None
) -> Totals:
    progress = Progress(manifest.rows, found.totals)
    all_rows = records.require(store, keys.manifest(job.root_id), Manifest).rows
    signals: list[int] = []

    def interrupt(signal_number: int) -> None:
        if signals:
            leave_at_once(signal_number)
        signals.append(signal_number)
        worker.stop()

    def on_stored(totals: Totals) -> None:
        progress.add(totals)
        whole = progress.whole
        hopeless = max_failed is not None and whole.failed / all_rows > max_failed
        if hopeless and manifest.rows - whole.rows > _WORTH_STOPPING_ROWS:
            worker.stop()

    with on_signal(interrupt), progress.shown():
        run_locally(store, job, found.unfinished_shards, worker, on_stored)
    if end_if_complete(store, job, manifest):
        return progress.own
    if signals:
        leave(signals[0])
    row, failure = first_failure(store, job, manifest)
    raise WarmbatchError(
        f"Stopped early: {progress.whole.failed:,} of {all_rows:,} rows failed, more than --max-failed allows (line "
        f"{row.line}: {failure.message.rstrip('.')}); fix the input, or run again without the flag to finish the rest."
    )


def _report(store: Store, job: Job, figures: dict[str, object], path: Path | None) -> None:
    content = json.dumps(figures, indent=2).encode() + b"\n"
    show_statistics(figures)
    store.create(keys.statistics(job.id), [content])
    if path:
        with replace_whole(path, "--stats") as file:
            file.write(content)
