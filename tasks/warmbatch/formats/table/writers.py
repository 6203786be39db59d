"""Writes a table's record batches, each with its answers beside it, as Parquet, JSONL, CSV, TSV or Excel."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from warmbatch.formats.table.answers import AnswerColumns
from warmbatch.formats.table.values.cells import Columns, json_values, with_arrow_types
from warmbatch.formats.table.values.merging import for_parquet, in_schema
from warmbatch.formats.table.values.python_values import has_infinity, json_value
from warmbatch.formats.table.workbook import write_workbook

_DELIMITERS = {"csv": ",", "tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)?%?")


class OutputBatch(NamedTuple):
    """Some rows of the output: the table's own cells, and the answers beside them."""

    cells: pa.Table
    answers: list[Sequence[Any]]  # There is one sequence for each answer column.
    first_row: int  # The number of rows in earlier batches.


@dataclass(frozen=True)
class TableWriter:
    columns: Columns
    answers: AnswerColumns
    formula_guard: bool = True

    @property
    def names(self) -> list[str]:
        return [*self.columns.names, *(column.name for column in self.answers.all)]

    def write(self, batches: Iterable[OutputBatch], file: IO[bytes], file_type: str) -> None:
        """Write the batches as one file of the type "parquet", "jsonl", "csv", "tsv" or "xlsx"."""
        if file_type == "parquet":
            write_parquet(map(self._as_arrow, batches), file)
        elif file_type == "jsonl":
            self._write_json_lines(batches, file)
        elif file_type == "xlsx":
            write_workbook(self.names, ((batch.cells.schema, self.plain_rows(batch)) for batch in batches), file)
        else:
            self._write_delimited(batches, file, _DELIMITERS[file_type])

    def plain_rows(self, batch: OutputBatch, keep_json: bool = False) -> Iterator[tuple[Any, ...]]:
        """Yield each row as JSON's values. With `keep_json`, a cell that was read as JSON keeps its exact text."""
        own = (
            [cell and _as_written(cell) for cell in batch.cells[name].to_pylist()]
            if keep_json and name in self.columns.json_types
            else json_values(batch.cells, name, self.columns)
            for name in self.columns.names
        )
        added = (self.answers.as_python(*pair) for pair in zip(self.answers.all, batch.answers, strict=True))
        return zip(*own, *added, strict=True)

    def _write_json_lines(self, batches: Iterable[OutputBatch], file: IO[bytes]) -> None:
        names = self.names
        for batch in batches:
            rows = [dict(zip(names, row, strict=True)) for row in self.plain_rows(batch, keep_json=True)]
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def _write_delimited(self, batches: Iterable[OutputBatch], file: IO[bytes], delimiter: str) -> None:
        def write(rows: Iterable[Sequence[Any]]) -> None:
            text = io.StringIO()
            csv.writer(text, delimiter=delimiter).writerows(map(self._as_text, row) for row in rows)
            file.write(text.getvalue().encode())

        write([self.names])
        for batch in batches:
            write(self.plain_rows(batch, keep_json=True))

    def _as_text(self, cell: Any) -> Any:
        """Return a cell for CSV. The formula guard puts a quote before text that a spreadsheet would run."""
        if isinstance(cell, msgspec.Raw):  # Only a string needs decoding, and a number so keeps all its digits.
            text = bytes(cell).decode()
            cell = from_json(text) if text.startswith('"') or text == "null" else text
        if isinstance(cell, bool | list | dict):
            return msgspec.json.encode(cell).decode()
        is_formula = self.formula_guard and isinstance(cell, str) and _FORMULA.match(cell)
        return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell

    def _as_arrow(self, batch: OutputBatch) -> pa.Table:
        table = with_arrow_types(batch.cells, self.columns)
        for column, cells in zip(self.answers.all, batch.answers, strict=True):
            table = table.append_column(column.name, self.answers.as_arrow(column, cells))
        return table


def _as_written(cell: bytes) -> Any:
    """Keep a cell's JSON text, unless it has Python's `Infinity`, which is no JSON."""
    if b"Infinity" in cell and has_infinity(value := from_json(cell)):
        return json_value(value)
    return msgspec.Raw(cell)


def write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    first = next(tables)
    schema = for_parquet(first.schema)
    with pq.ParquetWriter(_CountingStream(file), schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(in_schema(table, schema))


def write_json_lines(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for table in tables:
        file.write(msgspec.json.Encoder().encode_lines(table.to_pylist()))


class _CountingStream(io.RawIOBase):
    """Counts the bytes written, since Parquet asks for the position and an upload does not know it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._position = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position
