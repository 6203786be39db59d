"""Regroups the batches that Arrow reads, of whatever size, into record batches of a bounded size."""

import io
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from warmbatch.formats.table import record_batches
from warmbatch.formats.table.record_batches import CELL_BYTES, RecordBatch, check_width, is_full
from warmbatch.formats.table.values.arrow_values import is_bytes, is_list, is_text
from warmbatch_worker.errors import Refused, first_line


class MeasuredBatch(NamedTuple):
    batch: pa.RecordBatch
    row_bytes: int  # `RowBytes` gives it.


def rebatch(schema: pa.Schema, batches: Iterable[MeasuredBatch], file: str) -> Iterator[RecordBatch]:
    """Yield the rows in full batches. The last may have no rows, so that even an empty file shows its columns."""
    _check_schema(schema, file)
    gathered: list[pa.RecordBatch] = []
    rows = size = 0
    for batch, row_bytes in batches:
        while len(batch):
            rows_by_size = math.ceil((record_batches.BATCH_BYTES - size) / row_bytes)
            taken = batch.slice(0, min(record_batches.BATCH_ROWS - rows, rows_by_size))
            batch = batch.slice(len(taken))
            gathered.append(taken)
            rows += len(taken)
            size += len(taken) * row_bytes
            if is_full(rows, size):
                yield _combine(schema, gathered)
                gathered = []
                rows = size = 0
    yield _combine(schema, gathered)


class RowBytes:
    """Estimates the bytes that each row takes, once a value that cells share is repeated for every one of them."""

    def __init__(self, schema: pa.Schema) -> None:
        self.shared_columns = [index for index, field in enumerate(schema) if _shares_values(field.type)]
        self._other_columns = sorted(set(range(len(schema))).difference(self.shared_columns))

    def measure(self, batch: pa.RecordBatch) -> MeasuredBatch:
        size: int = batch.select(self._other_columns).nbytes
        size += sum(_expanded_bytes(batch.column(index)) for index in self.shared_columns)
        return MeasuredBatch(batch, size // max(1, len(batch)) + CELL_BYTES * max(1, len(batch.schema)))


def _shares_values(data_type: pa.DataType) -> bool:
    if pa.types.is_dictionary(data_type) or pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        return True
    return any(_shares_values(data_type.field(index).type) for index in range(data_type.num_fields))


def _expanded_bytes(array: pa.Array) -> int:
    data_type = array.type
    if pa.types.is_struct(data_type):
        return sum(map(_expanded_bytes, array.flatten()))
    if is_list(data_type):
        return _expanded_bytes(array.flatten())
    if pa.types.is_dictionary(data_type) and (is_text(data_type.value_type) or is_bytes(data_type.value_type)):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_binary()))
        return pc.sum(lengths.take(array.indices)).as_py() or 0
    if pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        return int(array.cast(pa.large_binary()).nbytes)
    return int(array.nbytes)


def _combine(schema: pa.Schema, batches: list[pa.RecordBatch]) -> RecordBatch:
    table = pa.Table.from_batches(batches) if batches else schema.empty_table()
    with suppress(pa.ArrowException):  # Not all dictionaries can be joined, and joining only saves space.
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
