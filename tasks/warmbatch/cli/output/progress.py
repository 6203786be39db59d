"""Shows how a job is doing: a bar on a terminal, and plain lines anywhere else."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from warmbatch.cli.output.terminal import console, print_message, printable
from warmbatch.jobs.progress.status import Status

_LINE_SECONDS = 10.0


class View(NamedTuple):
    rows: int
    done: int
    failed: int
    rows_per_second: float
    tokens_per_second: float
    note: str = ""

    @classmethod
    def of(cls, status: Status) -> "View":
        rows, rates = status.rows, status.per_second
        note = "" if status.state in ("in_progress", "completed") else status.state
        speed = rates.rows if rows.succeeded and not status.waiting_for and not note else 0.0
        return cls(rows.total, rows.succeeded + rows.failed, rows.failed, speed, rates.completion_tokens, note)

    def __str__(self) -> str:
        parts = [f"{self.done:,}/{self.rows:,} rows ({self.done * 100 // max(1, self.rows)}%)"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if speed := self.rows_per_second:
            left = timedelta(seconds=round((self.rows - self.done) / speed))
            parts += [f"{speed:,.1f} rows/s", f"{self.tokens_per_second:,.0f} tokens/s", f"{left} left"]
        return ", ".join(filter(None, [*parts, self.note]))


@contextmanager
def showing(view: Callable[[], View]) -> Iterator[None]:
    with _as_bar(view) if console.is_interactive else _as_lines(view):
        yield


def _as_bar(view: Callable[[], View]) -> Live:
    def render() -> Table:
        grid, now = Table.grid(padding=(0, 1)), view()
        grid.add_row(ProgressBar(max(1, now.rows), now.done, width=max(10, console.width - 80)), printable(str(now)))
        return grid

    return Live(console=console, get_renderable=render, refresh_per_second=2)


@contextmanager
def _as_lines(view: Callable[[], View]) -> Iterator[None]:
    over = threading.Event()

    def report() -> None:
        while not over.wait(_LINE_SECONDS):
            print_message(str(view()))

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        if view().rows:
            print_message(str(view()))
