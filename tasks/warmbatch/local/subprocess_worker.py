"""The worker of a local job, in a child process that can be started again when a row kills it."""

import logging
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from warmbatch.local.executor import OnStored
from warmbatch.local.worker import Assignment, WorkerReport
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import WarmbatchError

log = logging.getLogger(__name__)

STOP_SIGNAL = signal.SIGUSR1  # Not SIGTERM, which from anyone else, such as a memory watchdog, means a death.
_EXIT_SECONDS = 10.0


class WorkerDied(WarmbatchError):
    """The child process has ended in a way that a row may have caused."""


class SubprocessWorker:
    def __init__(self, settings: WorkerSettings, cache: Store, *, always_check: bool = False) -> None:
        self._settings = settings
        self._cache = cache
        self._always_check = always_check
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    @property
    def is_warm(self) -> bool:
        return self._child is not None

    def load(self, models: Models, later: list[Models]) -> None:
        if self._child is None:
            self._start()
        self._call(("load", models, later))

    def run(self, store: Store, assignment: Assignment, on_stored: OnStored) -> WorkerReport:
        report: WorkerReport = self._call(("run", str(store), assignment), on_stored)
        return report

    def stop(self) -> None:
        if self._child:
            process, _ = self._child
            process.send_signal(STOP_SIGNAL)

    def close(self) -> None:
        if self._child is None:
            return
        process, connection = self._child
        self._child = None
        try:
            process.communicate(timeout=_EXIT_SECONDS)  # It closes the child's standard input, which ends it.
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        connection.close()

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            # In a session of its own, so that a Ctrl-C reaches only the parent.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "warmbatch.local.worker_main", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._child = process, ours
        ours.send((self._settings, str(self._cache), self._always_check))

    def _call(self, message: tuple[object, ...], on_stored: OnStored = lambda _: None) -> Any:
        """Send a call, pass on what the child reports meanwhile, and return or raise what the call did."""
        assert self._child
        process, connection = self._child
        try:
            connection.send(message)
            while True:
                match connection.recv():
                    case "log", level, text:
                        log.log(level, text)
                    case "stored", counters:
                        on_stored(counters)
                    case "returned", value:
                        return value
                    case "raised", error:
                        self.close()
                        raise error
        except (EOFError, ConnectionError):
            status = process.wait()
        self.close()
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        raise WorkerDied(f"The worker's process {how}.")
