"""Reads CSV and TSV as people save them. Every cell stays the text that it is."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from warmbatch.formats.table.readers.csv_layout import find_layout
from warmbatch.formats.table.readers.csv_records import BACKSLASH_REMEDY, Record, read_records
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.text_files import LineFile
from warmbatch.notes import note
from warmbatch_worker.errors import Refused


def read_delimited(
    file: LineFile, wanted: Collection[str], limit: int, *, backslash_escapes: bool, is_tsv: bool
) -> Iterator[RecordBatch]:
    """Read the first `limit` rows. The header is the row that has the `wanted` columns."""
    if not (layout := find_layout(file, wanted, backslash_escapes, is_tsv)):
        return
    records = read_records(file, layout.dialect)
    header = next(islice((record for record in records if not record.is_blank), layout.title_rows, None))
    if layout.title_rows:
        note(f"Taking line {header.line} of {file.name} as its header, and skipping what is above.")
    names = _names(header.cells, file.name)
    yield from _pieces(names, _rows(records, len(names), limit, file.name), file.name)


def _names(header: list[str], file: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    check_width(len(names), file)
    names = [name or f"column_{place}" for place, name in enumerate(names, 1)]
    if repeated := next((name for name, count in Counter(names).items() if count > 1), None):
        raise Refused(f"The header of {file} has {repeated[:60]!r} twice; give each column its own name.")
    return names


def _rows(records: Iterator[Record], width: int, limit: int, file: str) -> Iterator[Record]:
    """Yield the records that are rows, and then note those that were skipped or are short."""
    taken = blank = empty_lines = short = first_short = 0
    for record in records:
        if not record.cells:
            empty_lines += 1
        # A lone "" is how a program writes the empty cell of a one-column table.
        elif record.is_blank and (record.cells, width) != ([""], 1):
            blank += 1
        else:
            if width == 1:  # Others write it as an empty line.
                blank, empty_lines = blank + empty_lines, 0
            if len(record.cells) < width:
                short, first_short = short + 1, first_short or record.line
            yield record
            if (taken := taken + 1) == limit:
                break
    if blank:
        note(f"Skipped {_count(blank)} of {file} in which every cell is empty.")
    if short:
        note(
            f"{file} has {_count(short)} with fewer cells than its header, first on line {first_short}; the missing "
            "cells are null."
        )


def _count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def _pieces(names: list[str], records: Iterator[Record], file: str) -> Iterator[RecordBatch]:
    rows: list[list[Any]] = []
    problems: dict[int, str] = {}
    size, width = 0, len(names)
    for record in records:
        if is_full(len(rows), size):
            yield _piece(names, rows, problems)
            rows, problems, size = [], {}, 0
        cells = record.cells
        size += sum(map(len, cells)) + CELL_BYTES * width
        if "".join(cells[width:]).strip():
            problems[len(rows)] = _too_many_cells(record, width, file)
        rows.append(cells if len(cells) == width else [*cells[:width], *[None] * (width - len(cells))])
    yield _piece(names, rows, problems)


def _too_many_cells(record: Record, width: int, file: str) -> str:
    remedy = BACKSLASH_REMEDY if record.has_escaped_quote else "put quotes around the cell that holds a separator"
    return (
        f"Line {record.line} of {file} has {len(record.cells)} cells and the header has {width}; {remedy}. The "
        f"further cells are {record.cells[width:]}."
    )


def _piece(names: list[str], rows: list[list[Any]], problems: dict[int, str]) -> RecordBatch:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return RecordBatch(pa.table([pa.array(column, pa.string()) for column in columns], names), problems)
