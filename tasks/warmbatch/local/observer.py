"""How the caller of a local run watches and interrupts it. Messages go to the `warmbatch` logger."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.time_left import seconds_left
from warmbatch.local.executor import ShardUpdate
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.result import RunningRows


class RunningJob:
    """A job while a local worker is running its shards."""

    def __init__(self, rows: int, earlier: Counters, stop: Callable[[], None]) -> None:
        self.rows = rows
        self.computed = Counters()  # The rows that have been stored since the worker took up the job.
        self.tokens_per_second = 0.0  # It counts each token of an answer as it is made.
        self.seconds_left: float | None = None
        self.is_stopped = False
        self._stop_worker = stop
        self._earlier = earlier
        self._started = time.monotonic()
        self._running: dict[tuple[int, int], RunningRows] = {}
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

    def add(self, update: ShardUpdate) -> None:
        with self._lock:
            self.computed += update.stored
            self._running[update.runner] = update.running
            if not update.running.rows:
                del self._running[update.runner]
            running = sum(self._running.values(), RunningRows())
            self.tokens_per_second = (self.computed.completion_tokens + running.completion_tokens) / self.seconds
            self.seconds_left = seconds_left(self.computed, running, self.rows - self.counters.rows, self.seconds)


class Observer:
    """It does nothing. The command line overrides it to handle signals and to show progress."""

    def loading_model(self) -> AbstractContextManager[None]:
        """Return a context for the time in which libraries import, download and compile."""
        return nullcontext()

    def running(self, job: RunningJob) -> AbstractContextManager[None]:
        """Return a context for the time in which the worker runs the job."""
        return nullcontext()

    def on_update(self, job: RunningJob) -> None:
        """Take note of the job's progress. It may be called on any thread."""

    def on_rank_lost(self, error: WarmbatchError) -> NoReturn:
        """End the process, because a tensor-parallel rank has died. It may be called on any thread."""
        exit_on_lost_rank(error)


SILENT = Observer()
