"""Arrow's record batches, of whatever size, as pieces of a bounded size."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from warmbatch.formats.table import record_batches
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.table.values.arrow_values import is_bytes, is_list, is_text
from warmbatch_worker.errors import Refused, first_line


def as_pieces(schema: pa.Schema, batches: Iterable[pa.RecordBatch], file: str) -> Iterator[RecordBatch]:
    """The last piece may have no rows, so that even an empty file shows its columns."""
    _check_schema(schema, file)
    gathered: list[pa.RecordBatch] = []
    rows = size = 0
    measure = RowBytes(schema)
    for batch in batches:
        row_bytes = measure(batch)
        while len(batch):
            room = min(record_batches.PIECE_ROWS - rows, -(-(record_batches.PIECE_BYTES - size) // row_bytes))
            part, batch = batch.slice(0, room), batch.slice(min(room, len(batch)))
            gathered.append(part)
            rows, size = rows + len(part), size + len(part) * row_bytes
            if is_full(rows, size):
                yield _piece(schema, gathered)
                gathered, rows, size = [], 0, 0
    yield _piece(schema, gathered)


class RowBytes:
    """Estimates what a batch's rows each take, once a value that cells share is repeated for every one of them."""

    def __init__(self, schema: pa.Schema) -> None:
        self.shared = [at for at, field in enumerate(schema) if _shares_values(field.type)]
        self._others = sorted(set(range(len(schema))).difference(self.shared))

    def __call__(self, batch: pa.RecordBatch) -> int:
        size: int = batch.select(self._others).nbytes + sum(_expanded_bytes(batch.column(at)) for at in self.shared)
        return size // max(1, len(batch)) + CELL_BYTES * max(1, len(batch.schema))


def _shares_values(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind) or pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return True
    return any(_shares_values(kind.field(at).type) for at in range(kind.num_fields))


def _expanded_bytes(array: pa.Array) -> int:
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_expanded_bytes, array.flatten()))
    if is_list(kind):
        return _expanded_bytes(array.flatten())
    if pa.types.is_dictionary(kind) and (is_text(kind.value_type) or is_bytes(kind.value_type)):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_binary()))
        return pc.sum(lengths.take(array.indices)).as_py() or 0
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return int(array.cast(pa.large_binary()).nbytes)
    return int(array.nbytes)


def _piece(schema: pa.Schema, batches: list[pa.RecordBatch]) -> RecordBatch:
    table = pa.Table.from_batches(batches) if batches else schema.empty_table()
    with suppress(pa.ArrowException):  # Not all dictionaries can be joined, and a piece is only smaller for it.
        table = table.combine_chunks()
    return RecordBatch(pa.Table.from_arrays(table.columns, schema=schema), {})


def _check_schema(schema: pa.Schema, file: str) -> None:
    check_width(len(schema), file)
    if len(set(schema.names)) < len(schema):
        raise Refused(f"{file} has two columns of one name; give each its own.")
    try:
        pq.ParquetWriter(io.BytesIO(), schema).close()
    except pa.ArrowException as error:
        raise Refused(
            f"{file} has a column that no output could hold ({first_line(error)}); cast it to a type of Parquet's."
        ) from error
