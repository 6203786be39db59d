"""A stretch of a table, as every reader delivers it and as it is stored."""

from typing import NamedTuple

import pyarrow as pa

PIECE_ROWS = 20_000
PIECE_BYTES = 16 * 2**20


class Piece(NamedTuple):
    cells: pa.Table
    problems: dict[int, str]  # By row: why it could not be read. Such a row fails.


def encode(table: pa.Table) -> bytes:
    """Arrow's own format, which gives every type back as it was."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def decode(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def is_full(rows: int, characters: int) -> bool:
    return rows >= PIECE_ROWS or characters >= PIECE_BYTES
