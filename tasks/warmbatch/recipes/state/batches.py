"""A recipe's rows, and the pieces in which they are stored. All that comes of one attempt stays in one piece."""

from typing import Any, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from warmbatch.storage import checksums, records
from warmbatch.storage.store.base import Store

Cells = dict[str, Any]
Value = TypeVar("Value")


class RecipeRow(msgspec.Struct, array_like=True):
    path: list[int]  # Its attempt, then its place at each step that can make several rows of one.
    origin: int  # A 64-bit digest of its source row.
    cells: Cells
    vectors: dict[str, bytes] = msgspec.field(default_factory=dict)  # Packed float32, by a digest of how it was made.

    def with_cells(self, cells: Cells, *place: int) -> "RecipeRow":
        return RecipeRow([*self.path, *place], self.origin, self.cells | cells, self.vectors)


class Rejection(NamedTuple):
    item: RecipeRow
    reason: str
    is_fault: bool = True  # Else the row only lost to a better one.


class RejectedRow(msgspec.Struct, array_like=True):
    attempt: int
    step: str
    reason: str
    cells: Cells


class RowBatch(msgspec.Struct):
    """After a step."""

    items: list[RecipeRow]
    rejected: list[msgspec.Raw]  # By this step and those before it.
    faults: int
    reason: str  # Of its first fault.


def put(store: Store, key: str, value: object) -> bool:
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        stream.write(msgspec.json.encode(value))
    return records.write_bytes(store, key, sink.getvalue().to_pybytes())


def find(store: Store, key: str, kind: type[Value]) -> Value | None:
    if (data := records.read_bytes(store, key)) is None:
        return None
    try:
        return msgspec.json.decode(pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(), type=kind)
    except (OSError, msgspec.DecodeError, pa.ArrowException):
        raise checksums.damaged(key) from None


def get(store: Store, key: str, kind: type[Value]) -> Value:
    if (value := find(store, key, kind)) is None:
        raise records.missing(key)
    return value
