"""Reads a table's files once, into a temporary file. Only then are all its columns and their types known."""

import json
import pickle
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import PurePosixPath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import xxhash

from warmbatch.errors import NoRowsLeft
from warmbatch.files.base import File
from warmbatch.files.local import explain
from warmbatch.formats.lines import LineFile, open_lines
from warmbatch.tables import pieces
from warmbatch.tables.cells import Columns, Kind
from warmbatch.tables.columns import plain_name
from warmbatch.tables.delimited import read_delimited
from warmbatch.tables.json_lines import read_json_lines
from warmbatch.tables.parquet import read_parquet
from warmbatch.tables.pieces import Piece
from warmbatch.tables.shapes import Shape, join
from warmbatch_worker.errors import Refused, first_line

KINDS: dict[str, Kind] = {
    ".csv": "CSV",
    ".tsv": "CSV",
    ".jsonl": "JSONL",
    ".ndjson": "JSONL",
    ".json": "JSONL",
    ".parquet": "Parquet",
}


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


class Table:
    def __init__(self, name: str, spool: IO[bytes], offset: int) -> None:
        self.name, self.rows, self._spool, self._to_skip = name, 0, spool, offset
        self._digest = xxhash.xxh3_128()
        self._kind: Kind | None = None
        self._schema = pa.schema([])
        self._shapes: dict[str, Shape] = {}
        self._index: list[int] = []  # Each piece's rows.

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    @property
    def columns(self) -> Columns:
        assert self._kind
        return Columns(self._kind, self._schema.names, len(self._index), self._shapes)

    def __iter__(self) -> Iterator[Piece]:
        """Each with all the columns."""
        self._spool.seek(0)
        for rows in self._index:
            data, problems = pickle.load(self._spool)
            table = pieces.decode(data)
            try:
                columns = [
                    table[field.name].cast(field.type)
                    if field.name in table.column_names
                    else pa.nulls(rows, field.type)
                    for field in self._schema
                ]
            except pa.ArrowException as error:
                raise self._disagreement(error) from error
            yield Piece(pa.table(columns, schema=self._schema), problems)

    def add(self, path: str, file: LineFile, wanted: Collection[str], encoding: str | None, limit: int) -> None:
        """`path` is the file's within its folder, where `key=value` names a column."""
        kind = _kind_of(file)
        if self._kind not in (None, kind):
            raise Refused(f"{self.name} holds both {self._kind} and {kind} files; keep one kind in it.")
        if encoding and kind != "CSV":
            raise Refused(f"--encoding is for CSV and TSV, and {file.name} is {kind}; leave it out.")
        self._kind, constants = kind, dict(part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
        self._digest.update(f"{constants}{kind}{file.digest()}".encode(errors="replace"))
        readers = {
            "CSV": lambda: read_delimited(file, wanted, encoding, is_tsv=suffix_of(file.name) == ".tsv"),
            "JSONL": lambda: read_json_lines(file, self._shapes, min(sys.maxsize, self._to_skip + limit - self.rows)),
            "Parquet": lambda: read_parquet(file),
        }
        with closing(readers[kind]()) as read:  # type: ignore[type-var]
            for cells, problems in read:
                skipped = min(len(cells), self._to_skip)
                self._to_skip -= skipped
                taken = cells.slice(skipped, min(len(cells), limit - self.rows))
                self._keep(self._with_constants(taken, constants), {at - skipped: why for at, why in problems.items()})
                if self.rows == limit:
                    return

    def _with_constants(self, cells: pa.Table, constants: dict[str, str]) -> pa.Table:
        for name, value in constants.items():
            text = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            cell = pa.scalar(text, pa.string())
            if self._kind == "JSONL":
                cell, self._shapes[name] = (
                    pa.scalar(json.dumps(text).encode()),
                    join(self._shapes.get(name, "null"), "string"),
                )
                if name in cells.column_names:
                    cells = cells.set_column(cells.column_names.index(name), name, cells[name].fill_null(cell))
            if name not in cells.column_names:
                cells = cells.append_column(name, pa.repeat(cell, len(cells)))
        return cells

    def _keep(self, cells: pa.Table, problems: dict[int, str]) -> None:
        if self._kind != "JSONL":  # Files may spell one header in several ways.
            known = {plain_name(name): name for name in self._schema.names if name not in cells.column_names}
            names = [n if n in self._schema.names else known.pop(plain_name(n), n) for n in cells.column_names]
            cells = cells if names == cells.column_names else cells.rename_columns(names)
        try:
            self._schema = _union(self._schema, cells.schema) if self._schema.names else cells.schema
        except pa.ArrowException as error:
            raise self._disagreement(error) from error
        if len(cells):
            try:
                pickle.dump((pieces.encode(cells), problems), self._spool)
            except OSError as error:
                raise Refused(f"Cannot copy {self.name} to the temporary folder: {explain(error, 'TMPDIR')}.") from None
            self._index.append(len(cells))
            self.rows += len(cells)

    def _disagreement(self, error: Exception) -> Refused:
        return Refused(f"The files of {self.name} disagree on a column's type ({first_line(error)}); make them agree.")


@contextmanager
def read_table(
    name: str,
    files: Iterable[tuple[str, File]],
    wanted: Collection[str],
    encoding: str | None,
    limit: int | None = None,
    offset: int = 0,
) -> Iterator[Table]:
    with tempfile.TemporaryFile() as spool:
        table = Table(name, spool, offset)
        for path, file in files:
            if table.rows != limit:
                with open_lines(file) as opened:
                    table.add(path, opened, wanted, encoding, limit or sys.maxsize)
        if offset and not table.rows:
            raise NoRowsLeft(name, offset)
        if not table.rows:
            raise Refused(f"The input {name} has no rows; give a table with at least one.")
        if not table.columns.names:
            raise Refused(f"No line of {name} is a JSON object with a key; if it is CSV, end its name in .csv.")
        yield table


def _kind_of(file: LineFile) -> Kind:
    with file.raw() as stream:
        if stream.read(4) == b"PAR1":
            return "Parquet"
    if kind := KINDS.get(suffix_of(file.name)):
        return kind
    with closing(file.lines()) as lines:  # type: ignore[type-var]
        first = next(lines, None)
    return "JSONL" if first and (first.text or "").startswith(("{", "[{")) else "CSV"


def _union(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    if one.equals(other):
        return one
    # A column that a file lacks is null there.
    return pa.schema(
        field.with_nullable(True) for field in pa.unify_schemas([one, other], promote_options="permissive")
    )
