"""Finds a CSV file's separator and header, by the columns that the user has named."""

from collections import Counter
from collections.abc import Collection
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple

from warmbatch.formats.table.columns import plain_name
from warmbatch.formats.table.readers.csv_records import CsvRecord, Dialect, InvalidCsv, backslash_remedy, filled_records
from warmbatch.formats.text_files import LineFile
from warmbatch.wording import row_count
from warmbatch_worker.errors import Refused

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # A spreadsheet does not quote every comma in a file of one column.
SAMPLE_ROWS = 100
_SAMPLE_SIZE = 4 * 2**20  # It counts characters and cells.
_MAX_NAME_CHARACTERS = 1024


class CsvLayout(NamedTuple):
    dialect: Dialect
    title_rows: int  # The records above the header that are not blank.


class _HeaderCandidate(NamedTuple):
    """A row that could be the header."""

    delimiter: str
    title_rows: int
    line: int
    width: int  # Empty last cells do not count.
    found: int  # How many of the wanted columns it has.
    is_regular: bool  # Whether it has several cells, and most rows below have as many.

    @property
    def rank(self) -> tuple[int, ...]:
        """Return a key that is largest for the likeliest header."""
        return self.found, self.is_regular, -self.title_rows, self.width


def find_layout(file: LineFile, wanted: Collection[str], backslash_escapes: bool, is_tsv: bool) -> CsvLayout | None:
    """Return the file's dialect and the place of its header, or None if the file has nothing in it."""
    names = {plain_name(name) for name in wanted}
    samples = {
        delimiter: _sample(file, Dialect(delimiter, backslash_escapes, is_strict=False))
        for delimiter in ("\t" + _DELIMITERS if is_tsv else _DELIMITERS)
    }
    headers = [header for delimiter, rows in samples.items() for header in _headers(delimiter, rows, names)]
    if not headers:
        return None
    header = max(headers, key=lambda each: each.rank)
    _check_is_the_only_one(header, headers, file.name)
    rows = [record.cells for record in samples[header.delimiter][header.title_rows :]]
    dialect = Dialect(
        delimiter=header.delimiter if len(rows[0]) > 1 else _NO_DELIMITER,
        backslash_escapes=backslash_escapes,
        has_space_after_delimiter=header.width > 1 and _has_spaced_separators(rows),
    )
    layout = CsvLayout(dialect, header.title_rows)
    if (is_tsv or header.delimiter == "\t") and not backslash_escapes and _is_unquoted(file, layout, header.width):
        return CsvLayout(dialect._replace(has_quoting=False), header.title_rows)
    return layout


def find_header(records: list[CsvRecord], wanted: Collection[str], file: str) -> tuple[int, int]:
    """Return how many of these filled rows are above the header, and how many of the wanted columns that has."""
    headers = _headers("", records, {plain_name(name) for name in wanted})
    header = max(headers, key=lambda each: each.rank)
    _check_is_the_only_one(header, headers, file)
    return header.title_rows, header.found


def _sample(file: LineFile, dialect: Dialect) -> list[CsvRecord]:
    sample: list[CsvRecord] = []
    size = 0
    with closing(filled_records(file, dialect)) as records, suppress(InvalidCsv):  # type: ignore[type-var]
        for record in islice(records, SAMPLE_ROWS):
            sample.append(record)
            size += len(record.cells) + sum(map(len, record.cells))
            if size > _SAMPLE_SIZE and len(sample) > 1:
                break
    return sample


def _headers(delimiter: str, records: list[CsvRecord], wanted: set[str]) -> list[_HeaderCandidate]:
    rows = [record.cells for record in records]
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    widths = [max(number for number, cell in enumerate(row, 1) if cell.strip()) for row in rows]
    usual_width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
    headers = []
    for index, row in enumerate(rows):
        if index and not _is_title(records[:index], records[index].line, filled, widths):
            continue
        found = len(wanted & {plain_name(cell) for cell in set(row) if len(cell) <= _MAX_NAME_CHARACTERS})
        below = rows[index + 1 :]
        has_like_rows = 2 * sum(len(each) == len(row) for each in below) >= max(len(below), 1 if index else 0)
        if index == 0 or (has_like_rows and (found or filled[index] == usual_width)):
            header = _HeaderCandidate(
                delimiter=delimiter,
                title_rows=index,
                line=records[index].line,
                width=widths[index],
                found=found,
                is_regular=has_like_rows and widths[index] > 1,
            )
            headers.append(header)
    return headers


def _is_title(above: list[CsvRecord], header_line: int, filled: list[int], widths: list[int]) -> bool:
    """Return whether the first rows can be a title for the next, and not a header and rows of data themselves.

    A title has fewer cells than the header and ends before its last column, so one column can have none. With several
    cells in a row, it also needs a blank line below it.
    """
    header = len(above)
    if max(filled[:header]) >= filled[header] or max(widths[:header]) >= widths[header]:
        return False
    next_line = above[-1].line + 1 + sum(cell.count("\n") for cell in above[-1].cells)
    return max(filled[:header]) == 1 or header_line > next_line


def _check_is_the_only_one(header: _HeaderCandidate, headers: list[_HeaderCandidate], file: str) -> None:
    for other in headers:
        if other.line < header.line and other.found == header.found > 0:
            raise Refused(
                f"Line {other.line} and line {header.line} of {file} could both be its header; remove any title, and "
                "put quotes around each cell that holds a separator."
            )


def _has_spaced_separators(rows: list[list[str]]) -> bool:
    """Return whether a space follows every separator of the header, and most of those below it."""
    header, *body = ([cell[0] == " " for cell in row[1:] if cell] for row in rows)
    below = [is_spaced for row in body for is_spaced in row]
    return all(header) and 2 * sum(below) > len(below)


def _is_unquoted(file: LineFile, layout: CsvLayout, width: int) -> bool:
    """Return whether quotes are plain text in this file. Many programs write TSV without any quoting."""

    def row_widths(dialect: Dialect) -> Counter[int]:
        """Count the rows of each width. There are none if the file cannot be read that way."""
        with suppress(InvalidCsv):
            return Counter(len(each.cells) for each in islice(filled_records(file, dialect), layout.title_rows, None))
        return Counter()

    quoted = row_widths(layout.dialect)
    plain = row_widths(layout.dialect._replace(has_quoting=False))
    if quoted and len(plain) == 1 and width > 1 and quoted.total() != plain.total():
        raise Refused(
            f'{file.name} has {row_count(quoted.total() - 1)} if " quotes a cell, and {plain.total() - 1:,} '
            "if it is text; save it as CSV, JSONL or Parquet."
        )
    if not quoted and row_widths(layout.dialect._replace(backslash_escapes=True)):
        raise Refused(f'{file.name} has \\" within quotes; {backslash_remedy()}, or save it as JSONL or Parquet.')
    return not quoted and len(plain) == 1
