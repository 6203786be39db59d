"""Messages on standard error."""

import logging
import re
from contextlib import suppress

from rich.console import Console

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def say(line: str) -> None:
    """Messages quote users' text, which must not be able to steer the terminal."""
    with suppress(OSError):  # A log on a full disk is no reason to stop.
        console.print(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line))


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
