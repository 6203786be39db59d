"""A job's statistics, for people."""

from collections.abc import Iterator
from typing import Any

from warmbatch.cli.terminal import say

_CAUSES_SHOWN = 5


def show_statistics(statistics: dict[str, Any]) -> None:
    say("")
    for label, text in _lines(statistics):
        say(f"{label:<13}{text}")


def _lines(statistics: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rows, tokens, seconds, rates = (statistics[key] for key in ("rows", "tokens", "seconds", "per_second"))
    counts = f"{rows['total']:,}: {rows['succeeded']:,} succeeded, {rows['failed']:,} failed"
    notes = {"cut_off": "cut off at their token limit", "reused": "from an earlier run"}
    yield "Rows", "; ".join([counts, *(f"{rows[key]:,} {note}" for key, note in notes.items() if rows[key])])
    yield (
        "Tokens",
        f"{tokens['prompt']:,} prompt ({tokens['prompt_computed']:,} computed), {tokens['completion']:,} generated",
    )
    if worker := statistics["worker"]:
        speed = f"{rates['completion_tokens']:,.0f} generated tokens/s, {rates['tokens']:,.0f} with prompts"
        yield "Throughput", f"{speed}, {rates['rows']:,.1f} rows/s, over {seconds['run']:,.1f} s"
        if seconds["first_token"] is not None:
            yield "First token", f"{seconds['first_token']:,.2f} s on average after a row enters the batch"
        in_use, peak, total = (f"{statistics['memory'][key] / 2**30:,.1f} GiB" for key in ("in_use", "peak", "total"))
        yield "Memory", f"{in_use} in use, {peak} at peak, {total} total"
        phases = ", ".join(f"{name.replace('_', '-')} {time:.1f}" for name, time in statistics["startup"].items())
        yield "Start-up", f"{seconds['startup']:,.1f} s: {phases}"
        yield "Worker", f"{worker['device']}, {worker['dtype']}, {worker['engine']} engine"
    for cause in statistics["failures"][:_CAUSES_SHOWN]:
        yield "Failed", f"{cause['rows']:,} with {cause['code']}, first on line {cause['line']}: {cause['message']}"
    if others := rows["failed"] - sum(cause["rows"] for cause in statistics["failures"][:_CAUSES_SHOWN]):
        yield "Failed", f"{others:,} in other ways; each row's line in the output gives its cause."
