"""Reads CSV and TSV as people save them. Every cell stays the text that it is."""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from warmbatch.formats.table.readers.csv_layout import find_layout
from warmbatch.formats.table.readers.csv_records import CsvRecord, backslash_remedy, read_records
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.text_files import LineFile
from warmbatch.notes import note
from warmbatch.wording import row_count
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_flag, spelling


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
    names = column_names(header.cells, file.name)
    yield from _record_batches(names, _rows(records, len(names), limit, file.name), file.name)


def column_names(header: list[str], file: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    check_width(len(names), file)
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if repeated := next((name for name, count in Counter(names).items() if count > 1), None):
        raise Refused(f"The header of {file} has {repeated[:60]!r} twice; give each column its own name.")
    return names


def _rows(records: Iterator[CsvRecord], width: int, limit: int, file: str) -> Iterator[CsvRecord]:
    """Yield the records that are rows, and then note those that were skipped or are short."""
    taken = blank = empty_lines = short = 0
    first_short_line = 0
    for record in records:
        if not record.cells:
            empty_lines += 1
        # A lone "" is how a program writes the empty cell of a one-column table.
        elif record.is_blank and (record.cells, width) != ([""], 1):
            blank += 1
        else:
            if width == 1:  # Others write it as an empty line.
                blank += empty_lines
                empty_lines = 0
            if len(record.cells) < width:
                short += 1
                first_short_line = first_short_line or record.line
            yield record
            taken += 1
            if taken == limit:
                break
    if blank:
        note(f"Skipped {row_count(blank)} of {file} in which every cell is empty.")
    if short:
        note(
            f"{file} has {row_count(short)} with fewer cells than its header, first on line {first_short_line}; the "
            "missing cells are null."
        )


def _record_batches(names: list[str], records: Iterator[CsvRecord], file: str) -> Iterator[RecordBatch]:
    rows: list[list[Any]] = []
    problems: dict[int, str] = {}
    size = 0
    width = len(names)
    for record in records:
        if is_full(len(rows), size):
            yield _record_batch(names, rows, problems)
            rows = []
            problems = {}
            size = 0
        cells = record.cells
        size += sum(map(len, cells)) + CELL_BYTES * width
        if "".join(cells[width:]).strip():
            problems[len(rows)] = _too_many_cells(record, width, file)
        missing_cells = [None] * (width - len(cells))
        rows.append(cells if len(cells) == width else [*cells[:width], *missing_cells])
    yield _record_batch(names, rows, problems)


def _too_many_cells(record: CsvRecord, width: int, file: str) -> str:
    remedy = "put quotes around the cell that holds a separator"
    if record.has_escaped_quote:
        with spelling(as_flag):  # The message is stored in a shard, which must be the same whoever writes it.
            remedy = backslash_remedy()
    return (
        f"Line {record.line} of {file} has {len(record.cells)} cells and the header has {width}; {remedy}. The "
        f"further cells are {record.cells[width:]}."
    )


def _record_batch(names: list[str], rows: list[list[Any]], problems: dict[int, str]) -> RecordBatch:
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    return RecordBatch(pa.table([pa.array(column, pa.string()) for column in columns], names), problems)
