"""Shows how a job is doing: a bar on a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from warmbatch.cli.terminal import console, say
from warmbatch.jobs.totals import Totals

_LINE_SECONDS = 10.0


class Progress:
    def __init__(self, rows: int, earlier: Totals) -> None:
        self.rows = rows
        self.own = Totals()
        self._earlier = earlier
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def whole(self) -> Totals:
        return self._earlier + self.own

    def add(self, totals: Totals) -> None:
        with self._lock:
            self.own += totals

    def line(self) -> str:
        whole, own, seconds = self.whole, self.own, time.monotonic() - self._started
        parts = [f"{whole.rows:,}/{self.rows:,} rows ({whole.rows * 100 // self.rows}%)"]
        if whole.failed:
            parts.append(f"{whole.failed:,} failed")
        if own.succeeded:  # Rows that fail take no time, and say nothing about the rest.
            left = timedelta(seconds=round((self.rows - whole.rows) * seconds / own.succeeded))
            parts += [
                f"{own.succeeded / seconds:,.1f} rows/s",
                f"{own.completion_tokens / seconds:,.0f} tokens/s",
                f"{left} left",
            ]
        return ", ".join(parts)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._as_bar() if console.is_interactive else self._as_lines():
            yield

    def _as_bar(self) -> Live:
        def render() -> Table:
            grid = Table.grid(padding=(0, 1))
            grid.add_row(ProgressBar(self.rows, self.whole.rows, width=max(10, console.width - 80)), self.line())
            return grid

        return Live(console=console, get_renderable=render, refresh_per_second=2)

    @contextmanager
    def _as_lines(self) -> Iterator[None]:
        over = threading.Event()

        def report() -> None:
            while not over.wait(_LINE_SECONDS):
                say(self.line())

        threading.Thread(target=report, daemon=True).start()
        try:
            yield
        finally:
            over.set()
            say(self.line())
