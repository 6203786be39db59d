"""The parent's end of the child processes. `child` is the other end."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, TypeVar

import psutil

from warmbatch_worker.errors import WarmbatchError

log = logging.getLogger(__name__)

Returned = TypeVar("Returned")

PROGRAM = ("-m", "warmbatch.isolated.child")

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 5.0  # After this, a call gives way to those that are quick.
_MAX_IDLE = 2
_LOW_PRIORITY = 10  # It leaves a slow call a tenth of a core that another process wants.
_LARGE_BYTES = 400 * 2**20
# The limit counts what is reserved, and these libraries would reserve much: Arrow its arenas, and BLAS for each core.
_VARIABLES = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}


class ProcessDied(WarmbatchError):
    """The child process ended in the middle of a call."""


class TimedOut(WarmbatchError):
    """The call has used up its time, and was stopped."""


class NoLongerWanted(Exception):
    """The call was stopped, since its caller has no more use for it."""


class ProcessPool:
    """Each call gets a process to itself. A few are kept for later calls, which spares those the imports."""

    def __init__(self, *, memory_bytes: int, seconds: float) -> None:
        self._memory_bytes = memory_bytes
        self._seconds = seconds
        self._idle: list[_Child] = []
        self._lock = threading.Lock()

    def call(
        self,
        function: Callable[[], Returned],
        is_wanted: Callable[[], bool] = lambda: True,
        on_large: Callable[[], object] = lambda: None,
    ) -> Returned:
        """Return or raise what the function does. It must be one that can be pickled.

        `on_large` is called once, if the process comes to take much memory.
        """
        child = self._take()
        try:
            outcome, value = child.call(function, self._seconds, is_wanted, on_large)
        except BaseException:
            child.kill()
            raise
        self._keep_or_kill(child)
        if outcome == "raised":
            raise _rebuilt(*value)
        returned: Returned = value
        return returned

    def _take(self) -> "_Child":
        with self._lock:
            while self._idle:
                if (child := self._idle.pop()).is_reusable:
                    return child
                child.kill()
        return _Child(self._memory_bytes)

    def _keep_or_kill(self, child: "_Child") -> None:
        with self._lock:
            if len(self._idle) < _MAX_IDLE and child.is_reusable:
                self._idle.append(child)
                return
        child.kill()


class _Child:
    def __init__(self, memory_bytes: int) -> None:
        self._connection, theirs = Pipe()
        self._has_given_way = False
        self._folder = tempfile.TemporaryDirectory(prefix="warmbatch-", ignore_cleanup_errors=True)
        with theirs:
            self._process = psutil.Popen(
                [sys.executable, "-P", *PROGRAM, str(theirs.fileno()), str(memory_bytes), self._folder.name],
                stdin=subprocess.PIPE,  # It closes when this process ends, and that ends the child.
                pass_fds=[theirs.fileno()],
                env=os.environ | _VARIABLES | {"TMPDIR": self._folder.name},  # A killed process cannot clear up.
                process_group=0,  # In a session of its own, Linux would not weigh its priority against others.
            )

    @property
    def is_reusable(self) -> bool:
        return not self._is_large and not self._has_given_way and self._process.poll() is None

    @property
    def _is_large(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._process.memory_info().rss >= _LARGE_BYTES)
        return False

    def call(
        self,
        function: Callable[[], object],
        seconds: float,
        is_wanted: Callable[[], bool],
        on_large: Callable[[], object],
    ) -> tuple[str, Any]:
        began = time.monotonic()
        was_large = False
        try:
            self._connection.send(function)
            while True:
                if self._connection.poll(_POLL_SECONDS):
                    kind, value = self._connection.recv()
                    if kind != "log":
                        return kind, value
                    level, text, extra = value
                    log.log(level, text, extra=extra)
                if not is_wanted():
                    raise NoLongerWanted
                if not was_large and (was_large := self._is_large):
                    on_large()
                self._check_time(time.monotonic() - began, seconds)
        except (EOFError, OSError):
            raise ProcessDied(f"Its process ended with status {self._process.wait()}.") from None

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._connection.close()
        self._folder.cleanup()

    def _check_time(self, spent: float, seconds: float) -> None:
        if spent > seconds:
            raise TimedOut(f"It took more than {seconds:g} s")
        if spent > _PATIENCE_SECONDS and not self._has_given_way:
            self._has_given_way = True
            with suppress(psutil.Error):
                for thread in self._process.threads():  # On Linux, each has a priority of its own.
                    with suppress(OSError):
                        os.setpriority(os.PRIO_PROCESS, thread.id if psutil.LINUX else self._process.pid, _LOW_PRIORITY)


def _rebuilt(kind: type[Exception], arguments: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    """Return the error without calling its constructor, whose parameters may differ from its `args`."""
    error = kind.__new__(kind)
    error.args = arguments
    error.__dict__.update(attributes)
    return error
