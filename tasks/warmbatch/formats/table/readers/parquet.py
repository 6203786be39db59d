"""Reads Parquet a few rows at a time."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from warmbatch.formats.table import record_batches
from warmbatch.formats.table.readers.pandas_index import with_index_column
from warmbatch.formats.table.readers.rebatching import MeasuredBatch, RowBytes, rebatch
from warmbatch.formats.table.record_batches import RecordBatch
from warmbatch.formats.table.values.arrow_values import INTERVALS
from warmbatch.formats.text_files import LineFile
from warmbatch.notes import note
from warmbatch_worker.errors import Refused, first_line

MAGIC = b"PAR1"

_ROWS_PER_READ = 256


def read_parquet(file: LineFile) -> Iterator[RecordBatch]:
    with file.raw() as stream:
        try:
            reader = _open_with_exact_times(stream, file.name)
            schema, batches = with_index_column(
                _with_intervals_marked(reader), _batches(reader), reader.metadata.num_rows
            )
            yield from rebatch(schema, batches, file.name)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            message = f"Cannot read {file.name} as Parquet ({first_line(error)}); write or copy it again."
            raise Refused(message) from error


def _open(stream: IO[bytes], int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        buffer_size=2**16,  # Each column has such a buffer.
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        page_checksum_verification=True,
    )


def _batches(reader: pq.ParquetFile) -> Iterator[MeasuredBatch]:
    """Read few rows at a time, and fewer if they are long.

    A file's sizes do not tell how long its rows are, since its encodings store a repeated value once.
    """
    row_bytes = RowBytes(reader.schema_arrow)
    for group in range(reader.num_row_groups):
        rows = 1
        for batch in reader.iter_batches(rows, row_groups=[group], use_threads=False):
            measured = row_bytes.measure(batch)
            yield measured
            rows_that_fit = record_batches.BATCH_BYTES // measured.row_bytes
            rows = max(1, min(4 * rows, _max_rows(batch, row_bytes.shared_columns), rows_that_fit))
            reader.reader.set_batch_size(rows)


def _max_rows(batch: pa.RecordBatch, shared_columns: list[int]) -> int:
    """Return the most rows to read at once.

    Arrow copies a column's whole dictionary into every batch, so a large dictionary needs a batch as large.
    """
    columns = map(batch.column, shared_columns)
    return max([_ROWS_PER_READ, *(len(each.dictionary) for each in columns if isinstance(each, pa.DictionaryArray))])


def _open_with_exact_times(stream: IO[bytes], name: str) -> pq.ParquetFile:
    """Open the file in the unit that suits the timestamps that Spark, Hive and Impala write as INT96.

    They can hold both nanoseconds and any year. Arrow's nanoseconds wrap around outside 1677 to 2262, so they are
    taken only where a value needs them and all fit.
    """
    coarse = _open(stream, "us")
    paths = [column.path for column in coarse.schema if column.physical_type == "INT96"]
    if not paths:
        return coarse
    fine = _open(stream, "ns")
    needs_nanoseconds = False
    all_fit = True
    for both in zip(*(each.iter_batches(1024, columns=paths) for each in (coarse, fine)), strict=True):
        for micro, nano in zip(*(_timestamps(batch.to_struct_array()) for batch in both), strict=True):
            microseconds, nanoseconds = micro.to_numpy().view("int64"), nano.to_numpy().view("int64")
            needs_nanoseconds |= bool((nanoseconds != microseconds * 1000).any())  # Both sides wrap alike.
            all_fit &= bool((nanoseconds // 1000 == microseconds).all())
    if needs_nanoseconds and not all_fit:
        note(f"{name} has times outside the years 1677 to 2262, so its times are read to the microsecond.")
    return fine if needs_nanoseconds and all_fit else coarse


def _timestamps(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_timestamp(array.type):
        yield array.drop_null()
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _timestamps(child)
    elif pa.types.is_nested(array.type):
        yield from _timestamps(array.values)


def _with_intervals_marked(reader: pq.ParquetFile) -> pa.Schema:
    schema = reader.schema_arrow
    paths = [f"{column.path}." for column in reader.schema if column.converted_type == "INTERVAL"]
    for index, field in enumerate(schema):
        if any(path.startswith(f"{field.name}.") for path in paths):
            schema = schema.set(index, field.with_metadata({**(field.metadata or {}), INTERVALS: b""}))
    return schema
