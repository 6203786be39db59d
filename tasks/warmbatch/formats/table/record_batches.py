"""A record batch is some consecutive rows of a table. Every reader yields these, and a job stores them."""

from typing import NamedTuple

import pyarrow as pa

from warmbatch_worker.errors import Refused

BATCH_ROWS = 20_000
BATCH_BYTES = 16 * 2**20
CELL_BYTES = 16  # What a cell takes in memory beside its content, even if it is empty.
MAX_COLUMNS = 10_000


class RecordBatch(NamedTuple):
    cells: pa.Table
    problems: dict[int, str]  # It says why a row could not be read, by the row's position. Such a row fails.


def encode(table: pa.Table) -> bytes:
    """Return the table in Arrow's own format, which gives every type back as it was."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decode(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def is_full(rows: int, size: int) -> bool:
    """Return whether a record batch of this many rows and bytes can take no more."""
    return rows >= BATCH_ROWS or size >= BATCH_BYTES


def check_width(columns: int, file: str) -> None:
    if columns > MAX_COLUMNS:
        raise Refused(f"{file} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}; keep only those you need.")
