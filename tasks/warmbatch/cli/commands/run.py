"""`warmbatch run`: a whole job on this machine."""

import os
import time
from dataclasses import replace

import typer
import xxhash

from warmbatch.cli.exits import leave, on_signal, rows_exit
from warmbatch.cli.files import check_writable, one_input, outputs, write_statistics
from warmbatch.cli.flags import options
from warmbatch.cli.flags.input_flags import InputFlags, with_input_flags
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.local_jobs import LocalJob, prepare, run_all
from warmbatch.cli.output.report import labelled, show_statistics
from warmbatch.cli.output.terminal import print_message
from warmbatch.formats.openai.writer import NEVER_RUN
from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.create.resume import Intent
from warmbatch.jobs.formats.registry import format_for_options, format_of_job
from warmbatch.jobs.formats.table import TABLE
from warmbatch.jobs.options import InputOptions
from warmbatch.jobs.progress.statistics import CheckpointStatistics, Statistics
from warmbatch.jobs.records import TokenLimits
from warmbatch.jobs.shards import SHARD_ROWS
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notes import collecting_notes
from warmbatch.storage import keys
from warmbatch.storage.addresses import file_at, store_at
from warmbatch.storage.overwrites import check_overwrites, model_files
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch_worker.config.fingerprint import run_digest
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.result import Failure

_OVER_BUDGET = Failure(f"{NEVER_RUN}expired", "The token budget was spent before this row had an answer.")


@with_input_flags
@with_worker_flags
def run(
    input: options.Input = None,
    *,
    output: options.Output,
    input_file: options.InputFile = None,
    model: options.Model = None,
    checkpoint: options.Checkpoints = None,
    seed: options.Seed = 0,
    asked: InputFlags,
    retry: options.Retry = None,
    max_failed: options.MaxFailed = None,
    stats: options.Stats = None,
    store: options.StoreLocation = None,
    shard_rows: options.ShardRows = None,
    flags: WorkerOptions,
    config: options.Config = None,
) -> None:
    """Run a Batch file or a table on this machine. The same command again resumes it.

    Files and the store may be paths or s3:// addresses.

    Exits with 0 if every row succeeded, 1 if the job could not finish, 2 if it was refused, 3 if some rows failed.
    """
    began, wishes = time.perf_counter(), asked.options(flags.adapter_names)
    if retry == "length" and not wishes.max_tokens:
        raise Refused("--retry length needs a new limit; add --max-tokens.")
    swept = _checkpoints(model, checkpoint, wishes, flags) if checkpoint else []
    address = one_input(input, input_file)
    job_format = format_for_options(wishes)
    check_writable(output, stats, job_format)
    check_worker_extra()
    results, settings = job_format.output_at(output).place, flags.settings(takes_new_weights=len(swept) > 1)
    storage = store_at(results.beside(DEFAULT_STORE) if store is None else store)
    with on_signal(leave):
        with collecting_notes(), open_input(address, wishes, swept[0] if swept else model) as source:
            check_overwrites(outputs(output, stats), model_files("the model", source.model))  # The rows may name it.
            settings = replace(settings, task=source.task)
            found = {
                name: (flags if name == source.model else replace(flags, revision=None)).find_models(name)
                for name in swept or [source.model]
            }
            jobs = []
            for name, models in found.items():
                intent = Intent(
                    input_name=source.name,
                    input_digest=source.digest,
                    output=xxhash.xxh3_64_hexdigest(os.fsencode(results.identity)),
                    model=name,
                    model_version=models.main.version,
                    dtype=settings.dtype,
                    seed=seed,
                    shard_rows=shard_rows or SHARD_ROWS,
                    limits=TokenLimits(wishes.max_tokens, settings.max_model_len),
                    retry=retry,
                    trust_remote_code=flags.trust_remote_code,
                    variant=run_digest(settings, models),
                    question=source.prompt_spec,
                    adapters=models.adapter_names,
                )
                jobs.append(prepare(storage, intent, models, source, wishes.reuse))
        if shard_rows not in (None, cut := jobs[0].job.shard_rows):
            print_message(f"The job is already cut into shards of {cut} rows; --shard-rows is for new jobs.")
        jobs[0].effort.prepare_seconds = time.perf_counter() - began
        run_all(storage, jobs, settings, wishes.token_budget, max_failed)
        figures = _export(storage, jobs, output, wishes.formula_guard, is_sweep=bool(swept))
        if stats:
            write_statistics(file_at(stats), CheckpointStatistics(figures) if swept else figures[0])
        print_message(labelled("Output", output))
    if not jobs[0].is_whole:
        raise WarmbatchError(
            "The token budget is spent. The output has the finished rows; a larger one resumes the job."
        )
    failed, rows = sum(each.rows.failed for each in figures), sum(each.rows.total for each in figures)
    raise typer.Exit(rows_exit(failed, rows, max_failed))


def _checkpoints(model: str | None, others: list[str], wishes: InputOptions, flags: WorkerOptions) -> list[str]:
    names = [model, *others] if model else others
    if not wishes.is_table or wishes.embed:
        raise Refused("--checkpoint compares answers in one table; add --prompt, --messages or --score.")
    if wishes.token_budget:
        raise Refused("--token-budget would leave some checkpoints without answers; use --limit instead.")
    if flags.revision and not model:
        raise Refused("--revision is for --model, and not for checkpoints; leave it out.")
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise Refused(f"The checkpoint {twice} is named twice; leave one out.")
    return names


def _export(store: Store, jobs: list[LocalJob], output: str, formula_guard: bool, is_sweep: bool) -> list[Statistics]:
    began, last = time.perf_counter(), jobs[-1]
    if is_sweep:
        summaries = TABLE.export_sweep(store, [local.job for local in jobs], output, formula_guard=formula_guard)
    else:
        placeholder = None if last.is_whole else _OVER_BUDGET
        job_format = format_of_job(last.job)
        summaries = [job_format.export(store, last.job, output, formula_guard=formula_guard, placeholder=placeholder)]
    last.effort.run_seconds += time.perf_counter() - began
    figures = [local.statistics(summary) for local, summary in zip(jobs, summaries, strict=True)]
    for local, own in zip(jobs, figures, strict=True):
        show_statistics(own, with_model=is_sweep)
        if local.is_whole:
            store.create(keys.statistics(own.job), [own.to_json()])
    return figures
