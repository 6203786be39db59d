"""Splits CSV text into records, each of a bounded length."""

import csv
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

from warmbatch.formats.text_files import MAX_LINE_CHARACTERS, NOT_TEXT, LineFile
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

_ESCAPE_OR_QUOTE = re.compile(r'\\[\\"]|"')


class Dialect(NamedTuple):
    delimiter: str
    backslash_escapes: bool = False
    has_quoting: bool = True
    has_space_after_delimiter: bool = False
    is_strict: bool = True


class CsvRecord(NamedTuple):
    line: int  # The line on which it begins.
    cells: list[str]
    has_escaped_quote: bool  # Its text has \", which may explain what is wrong with it.

    @property
    def is_blank(self) -> bool:
        return not "".join(self.cells).strip(" \t\r\n\xa0\x1a")


class InvalidCsv(Refused):
    """The text cannot be read in this dialect, though it may be in another."""


def backslash_remedy() -> str:
    return f'if \\" stands for a quote within a cell, as Spark writes it, add {option_name("backslash_escapes")}'


def read_records(file: LineFile, dialect: Dialect) -> Iterator[CsvRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with file.text(newline="") as text:
        lines = _Lines(text, file, dialect.backslash_escapes)
        reader = csv.reader(
            lines,
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=dialect.has_space_after_delimiter,
            strict=dialect.is_strict,
        )
        try:
            for cells in reader:
                yield CsvRecord(lines.record_line, cells, lines.has_escaped_quote)
                lines.begin_record()
        except csv.Error as error:
            remedy = 'close each " that opens a cell, and double each one inside it'
            raise InvalidCsv(
                f"The row on line {lines.record_line} of {file.name} is not valid CSV ({error}); "
                f"{backslash_remedy() if lines.has_escaped_quote else remedy}."
            ) from None


def filled_records(file: LineFile, dialect: Dialect) -> Iterator[CsvRecord]:
    return (record for record in read_records(file, dialect) if not record.is_blank)


class _Lines:
    """The lines that `csv.reader` takes. It refuses bytes that are not text, and a record that is too long."""

    def __init__(self, text: IO[str], file: LineFile, backslash_escapes: bool) -> None:
        self._text = text
        self._file = file
        self._backslash_escapes = backslash_escapes
        self._number = 0
        self.begin_record()

    def begin_record(self) -> None:
        self.record_line = self._number + 1
        self.has_escaped_quote = False
        self._is_quoted = False
        self._characters_left = MAX_LINE_CHARACTERS

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(self._characters_left + 1)):
            raise StopIteration
        self._number += 1
        self._characters_left -= len(line)
        self._check(line)
        if self._number == 1:
            line = line.lstrip("\ufeff")
            if re.fullmatch(r'"?sep=."?\s*', line):  # Excel's hint becomes a blank line, to keep the line numbers.
                return "\n"
        if self._backslash_escapes:
            return _ESCAPE_OR_QUOTE.sub(self._unescaped, line)
        self.has_escaped_quote |= '\\"' in line
        return line

    def _check(self, line: str) -> None:
        if NOT_TEXT in line:
            raise Refused(
                f"Line {self._number} of {self._file.name} is not {self._file.encoding or 'UTF-8'} text; save the file "
                f"as UTF-8, or name its encoding with {option_name('encoding')}, such as cp1252, cp1251 or shift_jis."
            )
        if self._characters_left < 0:
            # Within one line the dialect makes no difference.
            error = Refused if self._number == self.record_line else InvalidCsv
            raise error(
                f"The row on line {self.record_line} of {self._file.name} is longer than {MAX_LINE_CHARACTERS:,} "
                'characters; shorten it, or close the " that opens a cell there.'
            )

    def _unescaped(self, match: re.Match[str]) -> str:
        """Undo an escape, but only within quotes. Python's own `escapechar` would drop the backslash of C:\\data."""
        if match[0] == '"':
            self._is_quoted = not self._is_quoted
        elif self._is_quoted:
            return '""' if match[0] == '\\"' else "\\"
        return match[0]
