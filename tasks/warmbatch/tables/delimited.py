"""Reads CSV and TSV as people save them. Every cell stays the text that it is."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from warmbatch.formats.lines import MAX_LINE_CHARACTERS, NOT_TEXT, LineFile
from warmbatch.tables.columns import plain_name
from warmbatch.tables.pieces import Piece, is_full
from warmbatch_worker.errors import Refused

log = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # For one column, in whose cells a spreadsheet does not quote every comma.
_ROWS_TO_GLANCE_AT = 100

_Record = tuple[int, list[str]]  # Its first line, and its cells.


class _Layout(NamedTuple):
    delimiter: str
    above: int  # Records before the header.
    width: int
    fit: tuple[int, ...]  # The higher, the likelier.


def read_delimited(file: LineFile, wanted: Collection[str], encoding: str | None, is_tsv: bool) -> Iterator[Piece]:
    """The header is the row that has the `wanted` columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    encoding = encoding or _encoding_of(file)
    delimiters = "\t" + _DELIMITERS if is_tsv else _DELIMITERS
    glances = {each: _glance(file, encoding, each) for each in delimiters}
    layouts = [_layout(each, rows, {plain_name(name) for name in wanted}) for each, rows in glances.items() if rows]
    if not layouts:
        raise Refused(f"The input {file.name} is empty; give a table with a header and rows.")
    layout = max(layouts, key=lambda each: each.fit)
    dialect: dict[str, Any] = {"delimiter": layout.delimiter if layout.width > 1 else _NO_DELIMITER, "strict": True}
    dialect["skipinitialspace"] = layout.width > 1 and _has_spaced_separators(glances[layout.delimiter][layout.above :])
    if (is_tsv or layout.delimiter == "\t") and _is_unquoted(file, encoding, dialect, layout):
        dialect["quoting"] = csv.QUOTE_NONE
    if layout.width == 1 and len(glances[layout.delimiter][layout.above]) > 1:
        dialect["delimiter"] = layout.delimiter  # Its lines end in empty cells.
    with file.text(encoding, newline="") as text:
        records = _records(text, dialect, file.name)
        line, header = next(islice(_filled(records), layout.above, None))
        if layout.above:
            log.info(f"Taking line {line} of {file.name} as its header, and skipping what is above.")
        yield from _pieces(_names(header, file.name), records, file.name)


def _encoding_of(file: LineFile) -> str | None:
    """None if the file shows it. Else it is what Excel writes in western Europe and the Americas."""
    first_bad, has_utf_8 = 0, False
    with file.text(None, newline="") as text:
        for number, line in enumerate(text, 1):
            if not line.isascii():
                first_bad = first_bad or (number if NOT_TEXT in line else 0)
                has_utf_8 = has_utf_8 or NOT_TEXT not in line
        is_marked = text.encoding != "utf-8"
    if first_bad and (has_utf_8 or is_marked):
        raise Refused(
            f"Line {first_bad} of {file.name} is in another encoding than the rest; save it all as UTF-8, or give "
            "--encoding."
        )
    if first_bad:
        log.info(f"{file.name} is not UTF-8, so it is read as Windows-1252; --encoding names another.")
    return "cp1252" if first_bad else None


def _glance(file: LineFile, encoding: str | None, delimiter: str) -> list[list[str]]:
    rows = []
    with file.text(encoding, newline="") as text, suppress(Refused):
        for _, cells in islice(_filled(_records(text, {"delimiter": delimiter}, file.name)), _ROWS_TO_GLANCE_AT):
            rows.append(cells)
    return rows


def _layout(delimiter: str, rows: list[list[str]], wanted: set[str]) -> _Layout:
    """A title has fewer cells than the header below it."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = Counter(map(len, rows)).most_common(1)[0][0]
    layouts = []
    for at, row in enumerate(rows):
        found = len(wanted & {plain_name(cell) for cell in row})
        is_header_like = all(count < filled[at] or count == 1 for count in filled[:at])
        if at == 0 or (is_header_like and (found or filled[at] == usual > 1)):
            width = max(place for place, cell in enumerate(row, 1) if cell.strip())
            below = rows[at + 1 :]
            is_regular = 2 * sum(len(each) == len(row) for each in below) >= max(len(below), at > 0)
            layouts.append(_Layout(delimiter, at, width, (found, is_regular and width > 1, -at, width)))
    return max(layouts, key=lambda each: each.fit)


def _has_spaced_separators(rows: list[list[str]]) -> bool:
    """All through the header, and mostly below it."""
    header, *body = ([cell[0] == " " for cell in row[1:] if cell] for row in rows)
    below = [is_spaced for row in body for is_spaced in row]
    return all(header) and 2 * sum(below) > len(below)


def _is_unquoted(file: LineFile, encoding: str | None, dialect: dict[str, Any], layout: _Layout) -> bool:
    """Many programs write TSV without any quoting, so a " may be just text."""

    def widths(quoting: int) -> Counter[int]:
        """Empty if it cannot be read that way."""
        with file.text(encoding, newline="") as text, suppress(Refused):
            records = islice(_filled(_records(text, dialect | {"quoting": quoting}, file.name)), layout.above, None)
            return Counter(len(cells) for _, cells in records)
        return Counter()

    quoted, plain = widths(csv.QUOTE_MINIMAL), widths(csv.QUOTE_NONE)
    if quoted and len(plain) == 1 and layout.width > 1 and quoted.total() != plain.total():
        raise Refused(
            f'{file.name} has {quoted.total() - 1:,} rows if " quotes a cell, and {plain.total() - 1:,} if it is text; '
            "save it as CSV, JSONL or Parquet."
        )
    return not quoted and len(plain) == 1


def _records(text: Iterable[str], dialect: dict[str, Any], name: str) -> Iterator[_Record]:
    reader, line = csv.reader(_without_marks(text), **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refused(
            f'The row on line {line} of {name} is not valid CSV ({error}); close each " that opens a cell, and double '
            "each one inside it."
        ) from None


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip(" \t\r\n\xa0\x1a") for cell in cells)


def _filled(records: Iterator[_Record]) -> Iterator[_Record]:
    return (record for record in records if not _is_blank(record[1]))


def _without_marks(text: Iterable[str]) -> Iterator[str]:
    """Excel's `sep=;` line is kept as a blank one, so that line numbers stay right."""
    lines = iter(text)
    first = next(lines, "").lstrip("\ufeff")
    yield "\n" if re.fullmatch(r'"?sep=."?\s*', first) else first
    for line in lines:  # noqa: UP028 (`yield from` would close the file with this generator)
        yield line


def _names(header: list[str], file: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    if repeated := next((name for name, count in Counter(names).items() if count > 1), None):
        raise Refused(f"The header of {file} has {repeated[:60]!r} twice; give each column its own name.")
    if any(NOT_TEXT in name for name in names):
        raise Refused(f"The header of {file} is not text in that encoding; check --encoding.")
    return names


def _pieces(names: list[str], records: Iterator[_Record], file: str) -> Iterator[Piece]:
    rows: list[list[Any]] = []
    problems: dict[int, str] = {}
    size, width, skipped = 0, len(names), 0
    for line, cells in records:
        # A lone "" is how a program writes the empty cell of a one-column table.
        if _is_blank(cells) and (cells, width) != ([""], 1):
            skipped += bool(cells)
            continue
        size += len(whole := "".join(cells))
        if NOT_TEXT in whole:
            raise Refused(f"Line {line} of {file} is not text in that encoding; give the right one with --encoding.")
        if len(cells) > width and any(cell.strip() for cell in cells[width:]):
            problems[len(rows)] = (
                f"Line {line} of {file} has {len(cells)} cells and the header has {width}; put quotes around the cell "
                f"that holds a separator. The further cells are {cells[width:]}."
            )
        rows.append(cells if len(cells) == width else [*cells, *[None] * width][:width])
        if is_full(len(rows), size):
            yield _piece(names, rows, problems)
            rows, problems, size = [], {}, 0
    if skipped:
        log.info(f"Skipped {skipped:,} row{'s' * (skipped > 1)} of {file} in which every cell is empty.")
    yield _piece(names, rows, problems)


def _piece(names: list[str], rows: list[list[Any]], problems: dict[int, str]) -> Piece:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return Piece(pa.table([pa.array(column, pa.string()) for column in columns], names), problems)
