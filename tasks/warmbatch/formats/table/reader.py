"""Reads a table's files once, into a temporary file. Only then are all its columns and their types known."""

import json
import pickle
import re
import sys
import tempfile
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa
import xxhash

from warmbatch.errors import NoRowsLeft
from warmbatch.formats.table import record_batches
from warmbatch.formats.table.columns import plain_name
from warmbatch.formats.table.readers import arrow, excel, parquet
from warmbatch.formats.table.readers.csv_file import read_delimited
from warmbatch.formats.table.readers.folders import KINDS, partition_values, suffix_of
from warmbatch.formats.table.readers.json_lines import read_json_lines
from warmbatch.formats.table.record_batches import RecordBatch, check_width
from warmbatch.formats.table.values.cells import Columns, Kind
from warmbatch.formats.table.values.json_types import JsonType, common_type
from warmbatch.formats.table.values.merging import TypeConflict, in_schema, merge_schemas
from warmbatch.formats.text_files import LineFile, open_lines
from warmbatch.storage.files.base import File
from warmbatch.storage.files.local import explain
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


@dataclass(frozen=True)
class ReadOptions:
    wanted: Collection[str] = ()  # The columns that the user has named, by which a CSV's header is found.
    encoding: str | None = None
    backslash_escapes: bool = False
    sheet: str | None = None
    offset: int = 0
    limit: int | None = None


class Table:
    """The rows of one or more files, kept in `spool`. It can be iterated more than once."""

    def __init__(self, name: str, spool: IO[bytes], options: ReadOptions) -> None:
        self.name = name
        self.rows = 0
        self.first_problem: str | None = None
        self._spool = spool
        self._options = options
        self._to_skip = options.offset
        self._digest = xxhash.xxh3_128(b"backslash escapes" if options.backslash_escapes else b"")
        self._digest.update((options.sheet or "").encode())
        self._kind: Kind | None = None
        self._schema = pa.schema([])
        self._json_types: dict[str, JsonType] = {}
        self._batch_count = 0

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    @property
    def columns(self) -> Columns:
        assert self._kind
        return Columns(
            kind=self._kind, names=self._schema.names, batch_count=self._batch_count, json_types=self._json_types
        )

    @property
    def wanted_columns(self) -> list[str]:
        wanted = set(map(plain_name, self._options.wanted))
        return [name for name in self._schema.names if plain_name(name) in wanted]

    @property
    def rows_left(self) -> int:
        """Return how many more rows the limit allows."""
        return (self._options.limit or sys.maxsize) - self.rows

    def __iter__(self) -> Iterator[RecordBatch]:
        """Yield the record batches, each with all the columns."""
        self._spool.seek(0)
        for _ in range(self._batch_count):
            data, problems = pickle.load(self._spool)
            with self._type_conflicts_refused():
                cells = in_schema(record_batches.decode(data), self._schema)
            yield RecordBatch(cells, problems)

    def add(self, path: str, file: LineFile) -> None:
        """Append a file's rows. `path` is its path within the folder, where `key=value` names a column."""
        self._set_kind(_kind_of(file), file.name)
        partitions = dict(part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
        constants = partition_values(path)
        self._digest.update(f"{partitions}{self._kind}{file.digest()}".encode())
        with closing(self._read(file)) as read:
            for cells, problems in read:
                skipped = min(len(cells), self._to_skip)
                self._to_skip -= skipped
                taken = self._with_constants(cells.slice(skipped, min(len(cells), self.rows_left)), constants)
                self._append(taken, {row - skipped: why for row, why in problems.items() if row >= skipped})
                if not self.rows_left:
                    return

    def _set_kind(self, kind: Kind, file: str) -> None:
        if self._kind not in (None, kind):
            raise Refused(f"{self.name} holds both {self._kind} and {kind} files; keep one kind in it.")
        if self._options.encoding and kind not in ("CSV", "JSONL"):
            raise Refused(f"{option_name('encoding')} is for text, and {file} is {kind}; leave it out.")
        if self._options.backslash_escapes and kind != "CSV":
            raise Refused(f"{option_name('backslash_escapes')} is for CSV and TSV, and {file} is {kind}; leave it out.")
        if self._options.sheet and kind != "Excel":
            raise Refused(f"{option_name('sheet')} is for an Excel workbook, and {file} is {kind}; leave it out.")
        self._kind = kind

    def _read(self, file: LineFile) -> Generator[RecordBatch, None, None]:
        options = self._options
        limit = self._to_skip + self.rows_left
        if self._kind == "CSV":
            is_tsv = suffix_of(file.name) == ".tsv"
            yield from read_delimited(
                file, options.wanted, limit, backslash_escapes=options.backslash_escapes, is_tsv=is_tsv
            )
        elif self._kind == "JSONL":
            yield from read_json_lines(file, self._json_types, limit)
        elif self._kind == "Excel":
            yield from excel.read_excel(file, options.sheet, options.wanted, limit)
        elif self._kind == "Parquet":
            yield from parquet.read_parquet(file)
        else:
            yield from arrow.read_arrow(file)

    def _with_constants(self, cells: pa.Table, constants: dict[str, str | None]) -> pa.Table:
        """Add the columns that a partitioned file's path stands for."""
        for name, text in constants.items():
            cell = pa.scalar(text, pa.string())
            if self._kind == "JSONL":
                cell = pa.scalar(json.dumps(text).encode())
                if name in cells.column_names:
                    cells = cells.set_column(cells.column_names.index(name), name, cells[name].fill_null(cell))
                self._json_types[name] = common_type(self._json_types.get(name, "null"), "string")
            if name not in cells.column_names:
                cells = cells.append_column(name, pa.repeat(cell, len(cells)))
        return cells

    def _append(self, cells: pa.Table, problems: dict[int, str]) -> None:
        if self._kind != "JSONL":
            cells = self._with_known_spellings(cells)
        with self._type_conflicts_refused():
            self._schema = merge_schemas(self._schema, cells.schema) if self._schema.names else cells.schema
        check_width(len(self._schema), self.name)
        if not len(cells):
            return
        try:
            pickle.dump((record_batches.encode(cells), problems), self._spool)
        except OSError as error:
            raise Refused(f"Cannot copy {self.name} to the temporary folder: {explain(error, 'TMPDIR')}.") from None
        self.first_problem = self.first_problem or next(iter(problems.values()), None)
        self._batch_count += 1
        self.rows += len(cells)

    def _with_known_spellings(self, cells: pa.Table) -> pa.Table:
        """Rename the columns that an earlier file spelt in another way, as `First Name` for `first_name`."""
        known = set(self._schema.names)
        own = cells.column_names
        absent = {_without_spelling(name): name for name in sorted(known.difference(own))}
        names = [name if name in known else absent.pop(_without_spelling(name), name) for name in own]
        return cells if names == own else cells.rename_columns(names)

    @contextmanager
    def _type_conflicts_refused(self) -> Iterator[None]:
        try:
            yield
        except TypeConflict as error:
            raise Refused(f"The files of {self.name} disagree on a column's type: {error}; make them agree.") from None


@contextmanager
def read_table(name: str, files: Iterable[tuple[str, File]], options: ReadOptions) -> Iterator[Table]:
    with tempfile.TemporaryFile() as spool:
        table = Table(name, spool, options)
        for path, file in files:
            if table.rows_left:
                with open_lines(file, options.encoding) as opened:
                    table.add(path, opened)
        if options.offset and not table.rows:
            raise NoRowsLeft(name, options.offset)
        if not table.rows:
            lack = "has no rows" if table.columns.names else "is empty"
            raise Refused(f"The input {name} {lack}; give a table with at least one row.")
        if not table.columns.names:
            cause = table.first_problem or "If it is CSV, end its name in .csv."
            raise Refused(f"No line of {name} is a JSON object with a key. {cause}")
        yield table


def _kind_of(file: LineFile) -> Kind:
    with file.raw() as stream:
        head = stream.read(8)
    if head.startswith(parquet.MAGIC):
        return "Parquet"
    if head.startswith((arrow.FILE_MAGIC, arrow.STREAM_MAGIC)):
        return "Arrow"
    if head.startswith(excel.MAGIC):
        return "Excel"
    # Some programs export text under the name of a workbook.
    if (kind := KINDS.get(suffix_of(file.name))) and kind != "Excel":
        return kind
    with file.text() as text:
        start = text.read(2**16).lstrip("\ufeff \t\n")
    return "JSONL" if re.match(r"(\[\s*)?\{", start) else "CSV"


def _without_spelling(name: str) -> str:
    """Return the name without case or separators. Other signs tell columns apart, as `price ($)` from `price (€)`."""
    return re.sub(r"[\s_.-]+", "_", name.strip().casefold())
