"""Defines the exit statuses, and ends a command on a signal."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

from warmbatch.cli.output.terminal import console, print_message
from warmbatch.fleet.process import STOP_SIGNALS
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.scratch import remove_scratch


class Exit(IntEnum):
    SUCCEEDED = 0
    UNFINISHED = 1
    REFUSED = 2
    ROWS_FAILED = 3


def rows_exit(failed: int, rows: int, max_failed: float | None) -> Exit:
    """Return the exit status of a job that completed."""
    return Exit.SUCCEEDED if failed / rows <= (max_failed or 0) else Exit.ROWS_FAILED


@contextmanager
def on_signal(handle: Callable[[int], None], also: Iterable[int] = ()) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM this way for a while."""
    before = {number: signal.signal(number, lambda received, _: handle(received)) for number in (*STOP_SIGNALS, *also)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def leave(signal_number: int) -> NoReturn:
    print_message("Interrupted. Finished rows are stored; the same command resumes.")
    raise SystemExit(128 + signal_number)


def fail_at_once(error: WarmbatchError) -> NoReturn:
    """Print the error and end the process. Any thread may call it, whatever the others are waiting for."""
    console.show_cursor()
    if isinstance(error, Refused):
        print_message(f"Error: {error}")
        status = Exit.REFUSED
    else:
        print_message(f"Error: {error} Finished rows are stored; the same command resumes.")
        status = Exit.UNFINISHED
    remove_scratch()
    os._exit(status)


def leave_at_once(signal_number: int) -> NoReturn:
    """End a command that goes on where it stopped, if it is repeated."""
    _exit_on_signal(signal_number, b"Interrupted. The same command resumes.")


def abandon_at_once(signal_number: int) -> NoReturn:
    """End a command that has nothing to resume."""
    _exit_on_signal(signal_number, b"Interrupted.")


def _exit_on_signal(signal_number: int, message: bytes) -> NoReturn:
    """End the process without an exception, which a library that imports, downloads or compiles might swallow."""
    console.show_cursor()
    os.write(2, b"\n" + message + b"\n")
    remove_scratch()
    os._exit(128 + signal_number)
