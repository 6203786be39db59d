"""Shows a local run's progress on the terminal, and stops it on Ctrl-C or SIGTERM."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NoReturn

from warmbatch.cli.exits import fail_at_once, leave, leave_at_once, on_signal
from warmbatch.cli.output.progress import View, showing
from warmbatch.local.observer import Observer, RunningJob
from warmbatch_worker.errors import WarmbatchError


class TerminalObserver(Observer):
    def loading_model(self) -> AbstractContextManager[None]:
        return on_signal(leave_at_once)

    @contextmanager
    def running(self, job: RunningJob) -> Iterator[None]:
        """Let the first signal store what has finished. A second one leaves at once."""
        signals: list[int] = []

        def interrupt(signal_number: int) -> None:
            if signals:
                leave_at_once(signal_number)
            signals.append(signal_number)
            job.stop()

        with on_signal(interrupt), showing(partial(_view, job)):
            yield
        if signals and job.counters.rows < job.rows:
            leave(signals[0])

    def on_rank_lost(self, error: WarmbatchError) -> NoReturn:
        fail_at_once(error)


def _view(job: RunningJob) -> View:
    counters = job.counters
    return View(
        rows=job.rows,
        done=counters.rows,
        failed=counters.failed,
        rows_per_second=job.computed.succeeded / job.seconds,  # Rows that fail take no time.
        tokens_per_second=job.tokens_per_second,
        seconds_left=job.seconds_left,
    )
