"""Checks and estimates a job without generating anything. `warmbatch plan` is a call of `plan_job`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmbatch.errors import store_errors_refused
from warmbatch.formats.row import Row
from warmbatch.jobs.create.inputs import earlier_jobs, open_input
from warmbatch.jobs.create.known_results import known_results
from warmbatch.jobs.dry_run.time_estimate import TimeEstimate, estimate_time
from warmbatch.jobs.dry_run.token_count import TokenCount, TokenCounter
from warmbatch.jobs.formats.base import Input
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import JobOptions
from warmbatch.jobs.progress.summary import FailureCause
from warmbatch.jobs.records import TokenLimits
from warmbatch.jobs.runner.pinning import require_pin
from warmbatch.local.jobs import LocalInputOptions
from warmbatch.models.engine_selection import predict_engine
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.notes import collecting_notes, note
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_keyword, default_spelling
from warmbatch_worker.profile import BatchSize
from warmbatch_worker.startup.copies import for_one_copy
from warmbatch_worker.startup.dry_run import DryRun


@dataclass(frozen=True)
class PlannedRows:
    total: int
    failed: int
    truncated: int
    reused: int


@dataclass(frozen=True)
class PlannedTokens:
    prompt: int
    prompt_computed: int
    completion_at_most: int
    budget: int | None


@dataclass(frozen=True)
class ExamplePrompt:
    line: int
    text: str


@dataclass(frozen=True)
class JobPlan:
    """What `plan --json` prints."""

    model: str
    engine: str
    context: int
    rows: PlannedRows
    failures: list[FailureCause]
    tokens: PlannedTokens
    prefix_saving: float
    batch: BatchSize | None
    prompts: list[ExamplePrompt]
    notes: list[str]
    time: TimeEstimate | None


def history_store(store: str | None, output: str | None, options: JobOptions) -> Store:
    """Return the store that `run_job` would use, without creating it."""
    if store:
        return unchecked_store_at(store)
    if output:
        return unchecked_store_at(format_for_options(options).output_at(output).place.beside(DEFAULT_STORE))
    return unchecked_store_at(DEFAULT_STORE)


@default_spelling(as_keyword)
def plan_job(
    input: str, options: LocalInputOptions, worker_options: WorkerOptions, history: Store, output: str | None = None
) -> JobPlan:
    """Check every row and count its tokens. `history` has the earlier jobs, and any choice of engine."""
    check_worker_extra()
    options = options.model_copy(update={"adapters": worker_options.adapter_names})
    with collecting_notes() as notes, open_input(input, options, options.model) as source:
        models = worker_options.find_models(source.model)
        with store_errors_refused():
            selection = predict_engine(models, for_one_copy(models, worker_options.settings(source.task)), history)
        if selection.note:
            note(selection.note)
        if (copies := selection.settings.separate_copies) > 1:
            note(f"The batch is that of each of the {copies} copies. The time is for one worker, and they share it.")
        dry_run = DryRun(models, selection.settings)
        counter = TokenCounter(
            prompt_spec=source.prompt_spec,
            limits=TokenLimits(options.max_tokens),
            processor=dry_run.processor,
            check=dry_run.check,
            engine=dry_run.engine,
            today=time.time(),
        )
        with _reuse(source, options, history, output, models, worker_options.settings(source.task)) as is_reused:
            count = counter.count(source.rows(options.seed), is_reused)
        batch = _batch_size(dry_run, count)
    with store_errors_refused():
        estimate = estimate_time(history, source.model, dry_run.engine, worker_options.dtype, count)
    return JobPlan(
        model=source.model,
        engine=dry_run.engine,
        context=dry_run.context,
        rows=PlannedRows(
            total=count.rows, failed=count.failures.counters.failed, truncated=count.truncated, reused=count.reused
        ),
        failures=sorted(count.failures.causes, key=lambda cause: -cause.rows),
        tokens=PlannedTokens(
            prompt=count.prompt_tokens,
            prompt_computed=count.computed_tokens,
            completion_at_most=count.max_output_tokens,
            budget=options.token_budget,
        ),
        prefix_saving=round(1 - count.computed_tokens / count.unshared_tokens, 4) if count.unshared_tokens else 0.0,
        batch=batch,
        prompts=[ExamplePrompt(line, dry_run.text_of(tokens)) for line, tokens in count.examples],
        notes=notes,
        time=estimate,
    )


@contextmanager
def _reuse(
    source: Input,
    options: LocalInputOptions,
    store: Store,
    output: str | None,
    models: Models,
    settings: WorkerSettings,
) -> Iterator[Callable[[Row], bool]]:
    """Yield a function that tells whether `run` would take a row's result from an earlier job."""
    place = format_for_options(options).output_at(output).place.identity if output else ""
    history = options.history(store, place, models, settings)
    with store_errors_refused():
        options.check_reuse(store, source.model, models, settings)
        earlier = []
        if options.reuse or (not options.no_reuse and history.exists):
            earlier = earlier_jobs(store, source, [history], rows=source.count_rows()).jobs
    if not earlier:
        yield lambda _: False
        return
    limits = TokenLimits(options.max_tokens, settings.max_model_len)
    with known_results(store, earlier, require_pin(store, earlier[0]), limits) as known:
        yield lambda row: known.find(row) is not None


def _batch_size(dry_run: DryRun, count: TokenCount) -> BatchSize | None:
    """Return the batch for rows of the job's mean lengths. The job may be meant for a larger device than this one."""
    if not count.samples:
        return None
    try:
        return dry_run.batch_size(count.unshared_tokens // count.samples, count.max_output_tokens // count.samples)
    except Refused as error:
        note(f"A worker would not start on this device: {error}")
        return None
