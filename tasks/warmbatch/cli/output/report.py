"""A job's statistics, for people."""

from collections.abc import Iterator
from datetime import UTC, datetime

from warmbatch.cli.output.terminal import print_message
from warmbatch.formats.row import RowTerms
from warmbatch.jobs.formats.registry import format_in_statistics
from warmbatch.jobs.progress.statistics import Statistics
from warmbatch.jobs.progress.summary import FailureCause

_CAUSES_SHOWN = 5


def show_statistics(figures: Statistics, with_model: bool = False) -> None:
    print_message("")
    if with_model:
        print_message(labelled("Model", figures.model.name))
    for label, text in statistics_lines(figures):
        print_message(labelled(label, text))


def labelled(label: str, text: str) -> str:
    return f"{label:<13}{text}"


def moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}Z"


def statistics_lines(figures: Statistics) -> Iterator[tuple[str, str]]:
    rows, tokens, seconds, rates = figures.rows, figures.tokens, figures.seconds, figures.per_second
    counts = f"{rows.total:,}: {rows.succeeded:,} succeeded, {rows.failed:,} failed"
    notes = {
        "cut off at their token limit": rows.cut_off,
        "shortened to fit": rows.truncated,
        "from an earlier run": rows.reused,
    }
    yield "Rows", "; ".join([counts, *(f"{count:,} {note}" for note, count in notes.items() if count)])
    done = "scored" if figures.table and figures.table.max_tokens is None and tokens.completion else "generated"
    yield "Tokens", f"{tokens.prompt:,} prompt ({tokens.prompt_computed:,} computed), {tokens.completion:,} {done}"
    if guesses := figures.speculation:
        yield "Speculation", f"{guesses.acceptance_rate:.0%} of {guesses.drafted:,} drafted tokens were accepted"
    if worker := figures.worker:
        speed = f"{rates.completion_tokens:,.0f} {done} tokens/s, {rates.tokens:,.0f} with prompts"
        if embeds := worker.engine == "encoder":
            speed = f"{rates.tokens:,.0f} tokens/s"
        yield "Throughput", f"{speed}, {rates.rows:,.1f} rows/s, over {seconds.run:,.1f} s"
        if seconds.first_token is not None and not embeds:
            yield "First token", f"{seconds.first_token:,.2f} s on average after a row enters the batch"
        if memory := figures.memory:
            in_use, peak, total = (f"{size / 2**30:,.1f} GiB" for size in (memory.in_use, memory.peak, memory.total))
            yield "Memory", f"{in_use} in use, {peak} at peak, {total} total"
        phases = ", ".join(f"{name.replace('_', '-')} {time:.1f}" for name, time in figures.startup.items())
        yield "Start-up", f"{seconds.startup:,.1f} s: {phases}"
        yield (
            "Worker",
            ", ".join(filter(None, [worker.device, worker.dtype, f"{worker.engine} engine", worker.variant])),
        )
        if worker.agreement is not None:
            yield "FP8", f"picks {worker.agreement:.1%} of the original's tokens on held-out prompts"
        if worker.graphs is not None:
            yield "Graphs", f"{worker.graphs:,}, compiled in {worker.compile_seconds:,.1f} s"
        if worker.padded_share is not None:
            yield "Padding", f"{worker.padded_share:.1%} of the arithmetic"
    yield from failure_lines("Failed", figures.failures, rows.failed, format_in_statistics(figures).row_terms)


def failure_lines(label: str, causes: list[FailureCause], failed: int, terms: RowTerms) -> Iterator[tuple[str, str]]:
    for cause in causes[:_CAUSES_SHOWN]:
        first = f", first {terms.at(cause.line)}" if cause.line else ""
        yield label, f"{cause.rows:,} with {cause.code}{first}: {cause.message}"
    if others := failed - sum(cause.rows for cause in causes[:_CAUSES_SHOWN]):
        yield label, f"{others:,} in other ways; the output gives each row's cause."
