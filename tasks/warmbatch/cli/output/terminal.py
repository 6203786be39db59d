"""Messages on standard error, and results on standard output."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from rich.console import Console

from warmbatch.storage import records


class _MessageConsole(Console):
    def on_broken_pipe(self) -> None:
        """Drop all further messages. Rich would end the program, but a job needs no reader of its log."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = _MessageConsole(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters. Messages quote users' text, which must not be able to control the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_message(line: str) -> None:
    with suppress(OSError):  # A log on a full disk is no reason to stop.
        console.print(printable(line))


def print_result(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def print_json(value: object) -> None:
    sys.stdout.buffer.write(records.encode_indented(value))
    sys.stdout.flush()


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_result("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
