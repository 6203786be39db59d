"""Reads a file of lines, plain or compressed with gzip or Zstandard, and with any line ending.

Text is UTF-8, unless a byte-order mark or the user names another encoding. Nothing is guessed.
"""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import webencodings
import xxhash

from warmbatch.storage.files.base import File
from warmbatch_worker.errors import Refused, first_line
from warmbatch_worker.options import option_name

MAX_LINE_CHARACTERS = 32 * 2**20

COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd")

_GZIP_MAGIC = b"\x1f\x8b"
_ZSTANDARD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame that is skipped.
_BLOCK = 2**20
_HEAD_BYTES = 256
_UTF_32_MARKS = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)  # The web has no UTF-32, so webencodings lacks them.
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "zip or Excel",
    b"\xfd7zXZ": "xz",
    b"BZh": "bzip2",
    b"ARROW1": "Feather",
    b"\x04\x22\x4d\x18": "LZ4",
    b"\xd0\xcf\x11\xe0": "binary Excel",
}
_PADDING = " \t\n\ufeff\x1a"  # Joined files have a byte-order mark at each seam, and DOS ended files with Ctrl-Z.

# Bytes that are not text become a lone surrogate, by which readers find their line and refuse it.
NOT_TEXT = "\udcff"
codecs.register_error("warmbatch-mark", lambda error: (NOT_TEXT, getattr(error, "end", 0)))


class Line(NamedTuple):
    number: int
    text: str | None  # None if it is over the limit.


class LineFile:
    """An input that can be read more than once."""

    def __init__(self, name: str, file: IO[bytes], encoding: str | None = None) -> None:
        self.name = name
        self.encoding = encoding
        self._file = file
        self._stamp = self._current_stamp()

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self._from_start():
            while block := self._file.read(_BLOCK):
                digest.update(block)
        return digest.hexdigest()

    def lines(self) -> Iterator[Line]:
        """Yield the lines that are not blank."""
        with self.text() as text:
            yield from _split(text)

    @contextmanager
    def raw(self) -> Iterator[IO[bytes]]:
        with self._from_start():
            yield self._file

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[io.TextIOWrapper]:
        with self._from_start():
            stream = self._decompressed()
            head = stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]
            self._check_is_no_other_format(head)
            text = io.TextIOWrapper(stream, self._encoding_of(head), "warmbatch-mark", newline)
            with text:
                yield text

    def _decompressed(self) -> "io.BufferedReader[Any]":
        """Return a stream of the content. Closing it leaves the file open."""
        stream: Any = _Borrowed(self._file)
        head = self._file.read(_HEAD_BYTES)
        self._file.seek(0)
        if head.startswith(_GZIP_MAGIC):
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        elif head.startswith(_ZSTANDARD_MAGICS):
            import pyarrow as pa  # It is slow to import.

            stream = _Borrowed(pa.CompressedInputStream(stream, "zstd"))
        return io.BufferedReader(stream, 2**16)

    def _check_is_no_other_format(self, head: bytes) -> None:
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                remedy = "give JSONL, CSV or TSV, plain or compressed with gzip or Zstandard"
                if kind == "binary Excel":
                    remedy = "save it as .xlsx, without a password"
                elif kind == "zip or Excel":
                    remedy = f"unpack it, or give a workbook uncompressed and with {option_name('prompt')}"
                elif kind in ("Parquet", "Feather"):
                    remedy = f"add {option_name('prompt')} or {option_name('embed')}"
                raise Refused(f"{self.name} is a {kind} file; {remedy}.")

    def _encoding_of(self, head: bytes) -> str:
        if head.startswith(_UTF_32_MARKS):
            return "utf-32"
        named = codecs.lookup(self.encoding or "utf-8")
        start, encoding = webencodings.decode(head, webencodings.Encoding(named.name, named))
        if "\0" in start.partition("\n")[0]:  # Zero bytes are valid UTF-8, but no file of text begins with them.
            raise Refused(
                f"Line 1 of {self.name} has zero bytes, so it is not text in {encoding.name}; save it as UTF-8, or "
                f"name its encoding with {option_name('encoding')}, such as utf-16-le."
            )
        return str(encoding.codec_info.name)

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _from_start(self) -> Iterator[None]:
        """Rewind the file, explain any error in reading it, and refuse it if it has changed."""
        try:
            self._file.seek(0)
            yield
        except UnicodeError as error:  # UTF-16 without a byte-order mark raises it.
            raise Refused(
                f"Line 1 of {self.name} is not text in {self.encoding} ({first_line(error)}); give another "
                f"{option_name('encoding')}, such as utf-16-le."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            is_long = "too much memory" in str(error)  # Zstandard's window may have 128 MiB.
            remedy = "decompress it with `zstd -d --long=31`" if is_long else "copy it again"
            raise Refused(f"Cannot read {self.name} to its end ({first_line(error)}); {remedy}.") from error
        if self._current_stamp() != self._stamp:
            raise Refused(f"{self.name} changed while it was being read; run again when it is complete.")


@contextmanager
def open_lines(file: File, encoding: str | None = None) -> Iterator[LineFile]:
    with file.open() as stream:
        yield LineFile(str(file), stream, encoding)


def read_text(file: File) -> str:
    """Return the whole of a small file, such as a template or a recipe."""
    with open_lines(file) as opened, opened.text() as stream:
        text = stream.read(MAX_LINE_CHARACTERS + 1)
    if len(text) > MAX_LINE_CHARACTERS:
        raise Refused(f"{file} has more than {MAX_LINE_CHARACTERS:,} characters; check that it is the right file.")
    if NOT_TEXT in text:
        line = text.count("\n", 0, text.index(NOT_TEXT)) + 1
        raise Refused(f"Line {line} of {file} has bytes that are not valid text; save it as UTF-8.")
    return text.removeprefix("\ufeff")


class _Borrowed(io.RawIOBase):
    """Reads from a stream that others go on using after this one is closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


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
