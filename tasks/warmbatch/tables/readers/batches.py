"""Arrow's record batches, of whatever size, as pieces of a bounded size."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from warmbatch.tables import pieces
from warmbatch.tables.arrow_values import is_bytes, is_list, is_text
from warmbatch.tables.pieces import CELL_BYTES, Piece, check_width, is_full
from warmbatch_worker.errors import Refused, first_line


def as_pieces(schema: pa.Schema, batches: Iterable[pa.RecordBatch], file: str) -> Iterator[Piece]:
    """The last piece may have no rows, so that even an empty file shows its columns."""
    _check_schema(schema, file)
    gathered: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in batches:
        row_bytes = bytes_per_row(batch)
        while len(batch):
            room = min(pieces.PIECE_ROWS - rows, -(-(pieces.PIECE_BYTES - size) // row_bytes))
            part, batch = batch.slice(0, room), batch.slice(min(room, len(batch)))
            gathered.append(part)
            rows, size = rows + len(part), size + len(part) * row_bytes
            if is_full(rows, size):
                yield _piece(schema, gathered)
                gathered, rows, size = [], 0, 0
    yield _piece(schema, gathered)


def bytes_per_row(batch: pa.RecordBatch) -> int:
    """Estimate what a row takes once a value that a dictionary holds is repeated for each of its cells."""
    size = sum(map(_expanded_bytes, batch.columns))
    return size // max(1, len(batch)) + CELL_BYTES * max(1, batch.num_columns)


def _expanded_bytes(array: pa.Array) -> int:
    kind = array.type
    if pa.types.is_struct(kind):
        return sum(map(_expanded_bytes, array.flatten()))
    if is_list(kind):
        return _expanded_bytes(array.flatten())
    if pa.types.is_dictionary(kind) and (is_text(kind.value_type) or is_bytes(kind.value_type)):
        lengths = pc.binary_length(array.dictionary.cast(pa.large_binary()))
        return pc.sum(lengths.take(array.indices)).as_py() or 0
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):  # Views may share their bytes too.
        return int(array.cast(pa.large_binary()).nbytes)
    return int(array.nbytes)


def _piece(schema: pa.Schema, batches: list[pa.RecordBatch]) -> Piece:
    table = pa.Table.from_batches([pa.RecordBatch.from_arrays(each.columns, schema=schema) for each in batches], schema)
    with suppress(pa.ArrowException):  # Not all dictionaries can be joined, and a piece is only smaller for it.
        table = table.combine_chunks()
    return Piece(table, {})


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
