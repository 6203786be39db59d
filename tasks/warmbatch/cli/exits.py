"""Exit statuses, and leaving on a signal."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

from warmbatch.cli.terminal import console, say

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Exit(IntEnum):
    SUCCEEDED = 0
    UNFINISHED = 1
    REFUSED = 2
    ROWS_FAILED = 3


@contextmanager
def on_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM this way for a while."""
    before = [signal.signal(number, lambda received, _: handle(received)) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def leave(signal_number: int) -> NoReturn:
    say("Interrupted. Finished rows are stored; the same command resumes.")
    raise SystemExit(128 + signal_number)


def leave_at_once(signal_number: int) -> NoReturn:
    """For while libraries import, download or compile: they swallow exceptions or turn them into others."""
    console.show_cursor()
    os.write(2, b"\nInterrupted. The same command resumes.\n")
    os._exit(128 + signal_number)
