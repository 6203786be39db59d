"""Prints a job's statistics for people."""

from collections.abc import Iterator
from datetime import UTC, datetime

from warmbatch.cli.output.terminal import print_message
from warmbatch.formats.row import RowTerms
from warmbatch.jobs.formats.registry import format_in_statistics
from warmbatch.jobs.progress.statistics import Statistics, WorkerStatistics
from warmbatch.jobs.progress.summary import FailureCause
from warmbatch_worker.config.fingerprint import quantize_of

_CAUSES_SHOWN = 5


def show_statistics(statistics: Statistics, with_model: bool = False) -> None:
    print_message("")
    if with_model:
        print_message(labelled("Model", statistics.model.name))
    for label, text in statistics_lines(statistics):
        print_message(labelled(label, text))


def labelled(label: str, text: str) -> str:
    return f"{label:<13}{text}"


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}Z"


def statistics_lines(statistics: Statistics) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line of the report."""
    rows = statistics.rows
    counts = [f"{rows.total:,}: {rows.succeeded:,} succeeded, {rows.failed:,} failed"]
    if rows.cut_off:
        counts.append(f"{rows.cut_off:,} cut off at their token limit")
    if rows.truncated:
        counts.append(f"{rows.truncated:,} shortened to fit")
    if rows.reused:
        counts.append(f"{rows.reused:,} from an earlier run")
    yield "Rows", "; ".join(counts)

    tokens = statistics.tokens
    is_scoring = statistics.table and statistics.table.max_tokens is None and tokens.completion
    verb = "scored" if is_scoring else "generated"
    yield "Tokens", f"{tokens.prompt:,} prompt ({tokens.prompt_computed:,} computed), {tokens.completion:,} {verb}"
    if drafts := statistics.speculation:
        yield "Speculation", f"{drafts.acceptance_rate:.0%} of {drafts.drafted:,} drafted tokens were accepted"
    if statistics.worker:
        yield from _worker_lines(statistics, statistics.worker, verb)
    yield from failure_lines("Failed", statistics.failures, rows.failed, format_in_statistics(statistics).row_terms)


def _worker_lines(statistics: Statistics, worker: WorkerStatistics, verb: str) -> Iterator[tuple[str, str]]:
    seconds = statistics.seconds
    rates = statistics.per_second
    is_encoder = worker.engine == "encoder"
    if is_encoder:
        speed = f"{rates.tokens:,.0f} tokens/s"
    else:
        speed = f"{rates.completion_tokens:,.0f} {verb} tokens/s, {rates.tokens:,.0f} with prompts"
    yield "Throughput", f"{speed}, {rates.rows:,.1f} rows/s, over {seconds.run:,.1f} s"
    if seconds.first_token is not None and not is_encoder:
        yield "First token", f"{seconds.first_token:,.2f} s on average after a row enters the batch"
    if memory := statistics.memory:
        in_use, peak, total = (f"{size / 2**30:,.1f} GiB" for size in (memory.in_use, memory.peak, memory.total))
        yield "Memory", f"{in_use} in use, {peak} at peak, {total} total"
    phases = ", ".join(f"{name.replace('_', '-')} {time:.1f}" for name, time in statistics.startup.items())
    yield "Start-up", f"{seconds.startup:,.1f} s: {phases}"
    yield "Worker", ", ".join(filter(None, [worker.device, worker.dtype, f"{worker.engine} engine", worker.variant]))
    if worker.agreement is not None:
        yield (
            "int8" if quantize_of(worker.variant) == "int8" else "FP8",
            f"picks {worker.agreement:.1%} of the original's tokens on held-out prompts",
        )
    if worker.graphs is not None:
        yield "Graphs", f"{worker.graphs:,}, compiled in {worker.compile_seconds:,.1f} s"
    if worker.late_compilations:
        yield "Late graphs", f"{worker.late_compilations:,}, compiled after the warm-up"
    if worker.cpu_fallbacks:
        yield "On the CPU", ", ".join(f"{name} {calls:,} times" for name, calls in worker.cpu_fallbacks.items())
    if check := worker.self_check:
        yield (
            "Self-check",
            f"differs from the plain forward pass by {check.difference:.3g}, within {check.tolerance:.3g}",
        )
    if worker.padded_share is not None:
        yield "Padding", f"{worker.padded_share:.1%} of the arithmetic"


def failure_lines(label: str, causes: list[FailureCause], failed: int, terms: RowTerms) -> Iterator[tuple[str, str]]:
    for cause in causes[:_CAUSES_SHOWN]:
        first = f", first {terms.at(cause.line)}" if cause.line else ""
        yield label, f"{cause.rows:,} with {cause.code}{first}: {cause.message}"
    if others := failed - sum(cause.rows for cause in causes[:_CAUSES_SHOWN]):
        yield label, f"{others:,} in other ways; the output gives each row's cause."
