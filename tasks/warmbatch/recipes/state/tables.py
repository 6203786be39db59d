"""The tables that a recipe names. A run has its own copy, so it goes on unchanged whatever happens to the files."""

from collections.abc import Iterator
from functools import reduce

import msgspec

from warmbatch.formats.table.reader import Table
from warmbatch.formats.table.record_batches import RecordBatch
from warmbatch.formats.table.values.cells import Columns, prompt_values
from warmbatch.formats.table.values.json_types import Shape, join, shape_of
from warmbatch.formats.table.values.python_values import has_infinity, json_value, why_unreadable, with_empty_as_null
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.records import StoredTable
from warmbatch.storage.keys import RunKeys
from warmbatch.storage.store.base import Store
from warmbatch_worker.startup_cache import digest_of

TableRow = Cells | str  # Or why it could not be read.


def describe(table: Table, encoding: str | None) -> StoredTable:
    shapes: dict[str, Shape] = dict.fromkeys(table.columns.names, "null")
    sizes = []
    for piece in table:
        sizes.append(len(piece.cells))
        for name in shapes:
            values = (
                json_value(cell) for cell in prompt_values(piece.cells, name, table.columns) if not has_infinity(cell)
            )
            shapes[name] = reduce(join, map(shape_of, values), shapes[name])
    return StoredTable(digest_of([table.digest, table.rows, table.columns.names, encoding]), shapes, sizes)


def store_table(store: Store, keys: RunKeys, table: Table, digest: str) -> None:
    columns, wanted = table.columns, table.wanted_columns
    for number, piece in enumerate(table):
        batches.put(store, keys.table(digest, number), list(_rows_of(piece, columns, wanted)))


def _rows_of(piece: RecordBatch, columns: Columns, wanted: list[str]) -> Iterator[TableRow]:
    values = (prompt_values(piece.cells, name, columns) for name in columns.names)
    for at, row in enumerate(zip(*values, strict=True)):
        cells = dict(zip(columns.names, row, strict=True))
        if columns.kind == "CSV":
            cells = with_empty_as_null(cells, wanted)
        yield piece.problems.get(at) or _why_unusable(cells, wanted) or json_value(cells)


def _why_unusable(cells: Cells, wanted: list[str]) -> str | None:
    for name, cell in cells.items():
        if has_infinity(cell):
            return f"`{name}` holds an infinity, which a recipe cannot carry; replace it."
        if name in wanted and (reason := why_unreadable(cell)):
            return f"`{name}` {reason}."
    return None


def read_rows(store: Store, keys: RunKeys, table: StoredTable, start: int = 0) -> Iterator[TableRow]:
    for number, size in enumerate(table.sizes):
        if start < size:
            yield from batches.get(store, keys.table(table.digest, number), list[TableRow])[start:]
        start = max(0, start - size)


def cycle_rows(store: Store, keys: RunKeys, table: StoredTable, start: int) -> Iterator[TableRow]:
    yield from read_rows(store, keys, table, start % table.rows)
    held = list(read_rows(store, keys, table)) if len(table.sizes) == 1 else None
    while True:
        yield from held or read_rows(store, keys, table)


def text_of(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
