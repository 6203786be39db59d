"""How the caller of a local run watches and interrupts it. Messages go to the `warmbatch` logger."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from warmbatch.jobs.counters import Counters
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch_worker.errors import WarmbatchError


class RunningJob:
    """A job while a local worker is running its shards."""

    def __init__(self, rows: int, earlier: Counters, stop: Callable[[], None]) -> None:
        self.rows = rows
        self.computed = Counters()  # The rows that have been stored since the worker took up the job.
        self.is_stopped = False
        self._stop_worker = stop
        self._earlier = earlier
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def counters(self) -> Counters:
        """The counters of all stored rows."""
        return self._earlier + self.computed

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def stop(self) -> None:
        """Make the worker store what has finished and return. It is safe in a signal handler."""
        self.is_stopped = True
        self._stop_worker()

    def add(self, stored: Counters) -> None:
        with self._lock:
            self.computed += stored


class Observer:
    """It does nothing. The command line overrides it to handle signals and to show progress."""

    def loading_model(self) -> AbstractContextManager[None]:
        """Return a context for the time in which libraries import, download and compile."""
        return nullcontext()

    def running(self, job: RunningJob) -> AbstractContextManager[None]:
        """Return a context for the time in which the worker runs the job."""
        return nullcontext()

    def on_stored(self, job: RunningJob) -> None:
        """Take note that more of the job's rows are stored. It may be called on any thread."""

    def on_rank_lost(self, error: WarmbatchError) -> NoReturn:
        """End the process, because a tensor-parallel rank has died. It may be called on any thread."""
        exit_on_lost_rank(error)


SILENT = Observer()
