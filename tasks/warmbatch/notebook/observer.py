"""Shows a run's progress in a notebook or a terminal, and stops the run on an interrupt."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warmbatch.local.observer import Observer, RunningJob


class NotebookObserver(Observer):
    _bar: Any = None

    @contextmanager
    def running(self, job: RunningJob) -> Iterator[None]:
        with warnings.catch_warnings(action="ignore"):  # Without ipywidgets it warns, and then draws the bar as text.
            from tqdm.auto import tqdm

        is_watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(total=job.rows, initial=job.counters.rows, unit="row", disable=not is_watched)
        with self._bar, _stopping_on_interrupt(job):
            yield

    def on_stored(self, job: RunningJob) -> None:
        self._bar.update(job.counters.rows - self._bar.n)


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
