"""The tables that a recipe names. A run has its own copy, so it goes on unchanged whatever happens to the files."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce

from warmbatch.formats.images.cells import addresses_in
from warmbatch.formats.images.sources import is_inline
from warmbatch.formats.table.reader import Table
from warmbatch.formats.table.record_batches import RecordBatch
from warmbatch.formats.table.values.cells import Columns, json_values, prompt_values
from warmbatch.formats.table.values.json_types import JsonType, common_type, json_type_of
from warmbatch.formats.table.values.python_values import has_infinity, json_value, why_unreadable, with_empty_as_null
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import Cells
from warmbatch.recipes.state.records import StoredTable
from warmbatch.storage.keys import RunKeys
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.startup_cache import digest_of

TableRow = Cells | str  # A string says why the row could not be read.


def describe(table: Table, encoding: str | None) -> StoredTable:
    """Read the table once, for its digest, its column types and the sizes of its batches."""
    types: dict[str, JsonType] = dict.fromkeys(table.columns.names, "null")
    sizes = []
    for batch in table:
        sizes.append(len(batch.cells))
        for name in types:
            values = (
                json_value(cell) for cell in prompt_values(batch.cells, name, table.columns) if not has_infinity(cell)
            )
            types[name] = reduce(common_type, map(json_type_of, values), types[name])
    digest = digest_of([table.digest, table.rows, table.columns.names, encoding])
    return StoredTable(digest=digest, column_types=types, batch_sizes=sizes)


def image_addresses(table: Table, columns: Iterable[str]) -> Iterator[str]:
    """Yield the paths and web addresses in those of the columns that the table has."""
    names = sorted(set(columns).intersection(table.columns.names))
    for batch in table if names else ():
        for name in names:
            for cell in json_values(batch.cells, name, table.columns):
                with suppress(BadRequest):  # The step that reads the cell rejects its row.
                    yield from (address for address in addresses_in(name, cell) if not is_inline(address))


def copy_table(store: Store, keys: RunKeys, table: Table, digest: str) -> None:
    columns = table.columns
    wanted = table.wanted_columns
    for number, batch in enumerate(table):
        batches.write(store, keys.table(digest, number), list(_rows_of(batch, columns, wanted)))


def _rows_of(batch: RecordBatch, columns: Columns, wanted: list[str]) -> Iterator[TableRow]:
    values = (prompt_values(batch.cells, name, columns) for name in columns.names)
    for index, row in enumerate(zip(*values, strict=True)):
        cells = dict(zip(columns.names, row, strict=True))
        if columns.kind == "CSV":
            cells = with_empty_as_null(cells, wanted)
        yield batch.problems.get(index) or _why_unusable(cells, wanted) or json_value(cells)


def _why_unusable(cells: Cells, wanted: list[str]) -> str | None:
    for name, cell in cells.items():
        if has_infinity(cell):
            return f"`{name}` holds an infinity, which a recipe cannot carry; replace it."
        if name in wanted and (reason := why_unreadable(cell)):
            return f"`{name}` {reason}."
    return None


def read_table_rows(store: Store, keys: RunKeys, table: StoredTable, start: int = 0) -> Iterator[TableRow]:
    for number, size in enumerate(table.batch_sizes):
        if start < size:
            yield from batches.require(store, keys.table(table.digest, number), list[TableRow])[start:]
        start = max(0, start - size)


def cycle_rows(store: Store, keys: RunKeys, table: StoredTable, start: int) -> Iterator[TableRow]:
    """Yield the rows from `start` on, and then the whole table again and again."""
    yield from read_table_rows(store, keys, table, start % table.rows)
    in_memory = list(read_table_rows(store, keys, table)) if len(table.batch_sizes) == 1 else None
    while True:
        yield from in_memory or read_table_rows(store, keys, table)


def readable_rows(store: Store, keys: RunKeys, table: StoredTable) -> Iterator[Cells]:
    return (row for row in read_table_rows(store, keys, table) if not isinstance(row, str))
