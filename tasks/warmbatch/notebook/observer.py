"""Shows a run's progress in a notebook or a terminal, and stops the run on an interrupt."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from warmbatch.local.observer import Observer, RunningJob

_BAR = "{l_bar}{bar}| {n_fmt}/{total_fmt} rows [{elapsed}{postfix}]"  # tqdm's own estimate goes by rows.


class NotebookObserver(Observer):
    _bar: Any = None

    @contextmanager
    def running(self, job: RunningJob) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it warns, and then draws the bar as text.
            from tqdm.auto import tqdm

        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(total=job.rows, initial=job.counters.rows, bar_format=_BAR, miniters=0, disable=not is_watched)
        with self._bar, _stopping_on_interrupt(job):
            yield

    def on_update(self, job: RunningJob) -> None:
        self._bar.set_postfix_str(_speed_of(job), refresh=False)
        self._bar.update(job.counters.rows - self._bar.n)


def _speed_of(job: RunningJob) -> str:
    parts = [f"{job.tokens_per_second:,.0f} tokens/s"] if job.tokens_per_second else []
    if job.seconds_left:
        parts.append(f"{timedelta(seconds=round(job.seconds_left))} left")
    return ", ".join(parts)


@contextmanager
def _stopping_on_interrupt(job: RunningJob) -> Iterator[None]:
    """Let the worker store what has finished and stay warm, and only then raise. A second interrupt raises at once."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return
    interrupts: list[bool] = []

    def interrupt(*_: object) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(True)
        job.stop()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if interrupts:
        raise KeyboardInterrupt
