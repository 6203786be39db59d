"""Writes a table's pieces, each with its answers beside it, as Parquet, JSONL, CSV or TSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from warmbatch.formats.table.answers import AnswerColumns
from warmbatch.formats.table.values.cells import Columns, json_values, typed
from warmbatch.formats.table.values.merging import for_parquet, in_schema
from warmbatch.formats.table.values.python_values import has_infinity, json_value

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9.,]*[0-9]([eE][+-]?[0-9]+)?%?")


class Answered(NamedTuple):
    cells: pa.Table
    answers: list[Sequence[Any]]  # By column.
    before: int  # The rows in earlier pieces.


@dataclass(frozen=True)
class Writer:
    columns: Columns
    answers: AnswerColumns
    formula_guard: bool = True

    @property
    def names(self) -> list[str]:
        return [*self.columns.names, *(column.name for column in self.answers.all)]

    def for_suffix(self, suffix: str) -> Callable[[Iterable[Answered], IO[bytes]], None]:
        delimited = {
            ".csv": lambda pieces, file: self._delimited(pieces, file, ","),
            ".tsv": lambda pieces, file: self._delimited(pieces, file, "\t"),
        }
        return self._parquet if suffix == ".parquet" else delimited.get(suffix, self._json_lines)

    def plain_rows(self, piece: Answered, keep_json: bool = False) -> Iterator[tuple[Any, ...]]:
        own = (
            [cell and _as_written(cell) for cell in piece.cells[name].to_pylist()]
            if keep_json and name in self.columns.shapes
            else json_values(piece.cells, name, self.columns)
            for name in self.columns.names
        )
        added = (self.answers.plain(*pair) for pair in zip(self.answers.all, piece.answers, strict=True))
        return zip(*own, *added, strict=True)

    def _json_lines(self, pieces: Iterable[Answered], file: IO[bytes]) -> None:
        names = self.names
        for piece in pieces:
            rows = [dict(zip(names, row, strict=True)) for row in self.plain_rows(piece, keep_json=True)]
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def _delimited(self, pieces: Iterable[Answered], file: IO[bytes], delimiter: str) -> None:
        def write(rows: Iterable[Sequence[Any]]) -> None:
            csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(map(self._text, row) for row in rows)
            file.write(text.getvalue().encode())

        write([self.names])
        for piece in pieces:
            write(self.plain_rows(piece, keep_json=True))

    def _text(self, cell: Any) -> Any:
        if isinstance(cell, msgspec.Raw):  # Only a string needs decoding, and a number so keeps all its digits.
            text = bytes(cell).decode()
            cell = from_json(text) if text.startswith('"') or text == "null" else text
        if isinstance(cell, bool | list | dict):
            return msgspec.json.encode(cell).decode()
        is_formula = self.formula_guard and isinstance(cell, str) and _FORMULA.match(cell)
        return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell

    def _parquet(self, pieces: Iterable[Answered], file: IO[bytes]) -> None:
        write_parquet(map(self._typed, pieces), file)

    def _typed(self, piece: Answered) -> pa.Table:
        table = typed(piece.cells, self.columns)
        for column, cells in zip(self.answers.all, piece.answers, strict=True):
            table = table.append_column(column.name, self.answers.typed(column, cells))
        return table


def _as_written(cell: bytes) -> Any:
    """Keep a cell's JSON text, unless it has Python's `Infinity`, which is no JSON."""
    if b"Infinity" in cell and has_infinity(value := from_json(cell)):
        return json_value(value)
    return msgspec.Raw(cell)


def write_parquet(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    first = next(tables)
    schema = for_parquet(first.schema)
    with pq.ParquetWriter(_Counted(file), schema, compression="zstd") as writer:
        for table in chain([first], tables):
            writer.write_table(in_schema(table, schema))


class _Counted(io.RawIOBase):
    """Parquet asks where it is, which an upload does not know."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position
