"""Reads a file of lines however it was saved: gzip, UTF-8, UTF-16 or UTF-32, with any line ending."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import xxhash

from warmbatch.files.base import File
from warmbatch_worker.errors import Refused, first_line

MAX_LINE_CHARACTERS = 32 * 2**20

_BLOCK = 2**20
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first.
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Without a mark, the zero bytes around the first, ASCII, characters tell.
_ZERO_PATTERNS = {"x000": "utf-32-le", "000x": "utf-32-be", "x0x0": "utf-16-le", "0x0x": "utf-16-be"}
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "zip or Excel",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"ARROW1": "Feather",
    b"\xd0\xcf\x11\xe0": "binary Excel",
}
_PADDING = " \t\n\ufeff\x1a"  # Joined files have a byte-order mark at each seam, and DOS ended files with Ctrl-Z.

# Bytes that are not text become a lone surrogate, which spoils only their line.
NOT_TEXT = "\udcff"
codecs.register_error("warmbatch-mark", lambda error: (NOT_TEXT, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int
    text: str | None  # None if it is over the limit.


class LineFile:
    """An input that can be read more than once."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        self._file = file
        self._stamp = self._current_stamp()

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self._from_start():
            while block := self._file.read(_BLOCK):
                digest.update(block)
        return digest.hexdigest()

    def lines(self) -> Iterator[Line]:
        """The lines that are not blank."""
        with self.text() as text:
            yield from _split(text)

    @contextmanager
    def raw(self) -> Iterator[IO[bytes]]:
        with self._from_start():
            yield self._file

    @contextmanager
    def text(self, encoding: str | None = None, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        with self._from_start():
            stream: Any = self._file
            if _peek(stream).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=stream, mode="rb")
            text = io.TextIOWrapper(stream, encoding or self._encoding(_peek(stream)), "warmbatch-mark", newline)
            try:
                yield text
            finally:
                if not self._file.closed:
                    text.detach()

    def _encoding(self, head: bytes) -> str:
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                remedy = "add --prompt or --embed" if kind == "Parquet" else "give JSONL, CSV or TSV, plain or gzipped"
                raise Refused(f"{self.name} is a {kind} file; {remedy}.")
        marked = (encoding for mark, encoding in _MARKS if head.startswith(mark))
        return next(marked, _ZERO_PATTERNS.get("".join("x" if byte else "0" for byte in head[:4]), "utf-8"))

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _from_start(self) -> Iterator[None]:
        try:
            self._file.seek(0)
            yield
        except (OSError, EOFError, zlib.error) as error:
            raise Refused(f"Cannot read {self.name} to its end ({first_line(error)}); copy it again.") from error
        if self._current_stamp() != self._stamp:
            raise Refused(f"{self.name} changed while it was being read; run again when it is complete.")


@contextmanager
def open_lines(file: File) -> Iterator[LineFile]:
    with file.open() as stream:
        yield LineFile(str(file), stream)


def read_text(file: File) -> str:
    with open_lines(file) as opened, opened.text() as stream:
        text = stream.read(MAX_LINE_CHARACTERS).removeprefix("\ufeff")
    if NOT_TEXT in text:
        raise Refused(f"{file} has bytes that are not valid text; save it as UTF-8.")
    return text


def _peek(stream: IO[bytes]) -> bytes:
    head = stream.read(8)
    stream.seek(0)
    return head


def _split(text: io.TextIOWrapper) -> Iterator[Line]:
    number = 0
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARACTERS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK)
            yield Line(number, None)
        elif (content := line.strip(_PADDING)) and not content.isspace():
            yield Line(number, content)
