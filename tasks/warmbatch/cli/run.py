"""`warmbatch run`: a whole job on this machine."""

import dataclasses
import importlib.util
import json
import os
import time
from pathlib import Path

import typer
import xxhash

from warmbatch.cli import options
from warmbatch.cli.exits import Exit, leave, leave_at_once, on_signal
from warmbatch.cli.generate import generate
from warmbatch.cli.report import show_statistics
from warmbatch.cli.terminal import say
from warmbatch.files import check_writable, replace_whole
from warmbatch.formats.batch_input import check_is_batch, named_model, read_rows
from warmbatch.formats.lines import LineFile, open_lines
from warmbatch.jobs import records
from warmbatch.jobs.export import check_output, export
from warmbatch.jobs.history import Intent, find_or_create_job
from warmbatch.jobs.progress import Survey, end_if_complete, survey
from warmbatch.jobs.records import Job, Limits, Manifest
from warmbatch.jobs.retry import cut_retry
from warmbatch.jobs.sharding import cut
from warmbatch.jobs.statistics import Effort, statistics
from warmbatch.store import keys
from warmbatch.store.base import Store, StoreError
from warmbatch.store.directory import DirectoryStore
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource, find_model
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.startup import start_worker
from warmbatch_worker.worker import Worker

_SHARD_ROWS = 1000
_LINES_TO_GLANCE_AT = 100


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
    _check_worker_extra()
    settings = WorkerSettings(
        device=device,
        dtype=dtype,
        engine=engine,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_memory_bytes=kv_cache_memory_bytes,
        threads=threads,
    )
    directory = DirectoryStore(store or output.parent / ".warmbatch")
    with on_signal(leave):
        with open_lines(input) as file:
            name = _model_name(file, model)
            source = find_model(name, revision, token, trust_remote_code)
            intent = Intent(
                input_name=file.name,
                input_digest=file.digest(),
                output=xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(output))),
                model=name,
                model_version=source.version,
                dtype=dtype,
                seed=seed,
                shard_rows=shard_rows or _SHARD_ROWS,
                limits=Limits(max_tokens, max_model_len),
                retry=retry,
                trust_remote_code=trust_remote_code,
            )
            job, manifest = _prepare(directory, intent, file, only_model=None if model else name)
        if shard_rows not in (None, job.shard_rows):
            say(f"The job is already cut into shards of {job.shard_rows} rows; --shard-rows is for new jobs.")
        found = survey(directory, job, manifest)
        say(_headline(job, manifest, found))
        effort = Effort(prepare_seconds=time.perf_counter() - began)
        worker = _start(source, settings, job) if found.unfinished_shards else None
        warm = time.perf_counter()
        if worker:
            effort.totals = generate(directory, job, manifest, found, worker, max_failed)
            effort.profile, effort.memory = worker.profile, worker.memory()
        else:
            end_if_complete(directory, job, manifest)
        summary = export(directory, job, output)
        effort.run_seconds = time.perf_counter() - warm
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
    check_is_batch(file)
    in_rows = named_model(file, within_lines=_LINES_TO_GLANCE_AT if chosen else None)
    if not (name := chosen or in_rows):
        raise Refused(f"No row of {file.name} names a model; pass --model.")
    if in_rows not in (None, name):
        say(f"Rows name the model {in_rows}; --model answers them with {name}.")
    return name


def _check_worker_extra() -> None:
    for package in ("torch", "transformers", "numba"):
        if not importlib.util.find_spec(package):
            raise Refused(f'Running a model needs {package}; install warmbatch with its extra: pip install ".[worker]"')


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


def _start(source: ModelSource, settings: WorkerSettings, job: Job) -> Worker:
    say("Loading the model; a first start also downloads it and compiles the kernels.")
    with on_signal(leave_at_once):
        return start_worker(source, dataclasses.replace(settings, max_model_len=job.limits.max_model_len))


def _report(store: Store, job: Job, figures: dict[str, object], path: Path | None) -> None:
    content = json.dumps(figures, indent=2).encode() + b"\n"
    show_statistics(figures)
    store.create(keys.statistics(job.id), [content])
    if path:
        with replace_whole(path, "--stats") as file:
            file.write(content)
