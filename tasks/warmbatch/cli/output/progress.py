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
    """What a progress line shows at one moment."""

    rows: int = 0
    done: int = 0
    failed: int = 0
    rows_per_second: float = 0.0
    tokens_per_second: float = 0.0
    seconds_left: float | None = None
    note: str = ""

    @classmethod
    def of(cls, status: Status) -> "View":
        rows = status.rows
        note = "" if status.state in ("in_progress", "completed") else status.state
        is_running = not status.waiting_for and not note
        return cls(
            rows=rows.total,
            done=rows.succeeded + rows.failed,
            failed=rows.failed,
            rows_per_second=status.per_second.rows if is_running and rows.succeeded else 0.0,
            tokens_per_second=status.per_second.completion_tokens if is_running else 0.0,
            seconds_left=status.seconds_left,
            note=note,
        )

    def __str__(self) -> str:
        parts = [f"{self.done:,}/{self.rows:,} rows ({self.done * 100 // max(1, self.rows)}%)"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.rows_per_second:
            parts.append(f"{self.rows_per_second:,.1f} rows/s")
        if self.tokens_per_second:
            parts.append(f"{self.tokens_per_second:,.0f} tokens/s")
        if self.seconds_left is not None:
            parts.append(f"{timedelta(seconds=round(self.seconds_left))} left")
        if self.note:
            parts.append(self.note)
        return ", ".join(parts)


@contextmanager
def showing(view: Callable[[], View]) -> Iterator[None]:
    """Show the progress while the block runs. Another thread calls `view` for it."""
    with _as_bar(view) if console.is_interactive else _as_lines(view):
        yield


def _as_bar(view: Callable[[], View]) -> Live:
    def render() -> Table:
        now = view()
        grid = Table.grid(padding=(0, 1))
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
