"""A recipe's rows, and the compressed batches in which they are stored. All rows of one attempt stay in one batch."""

from typing import Any, NamedTuple, TypeVar

import msgspec
import pyarrow as pa

from warmbatch.storage import checksums, records
from warmbatch.storage.store.base import Store

Cells = dict[str, Any]
Value = TypeVar("Value")


class RecipeRow(msgspec.Struct, array_like=True):
    path: list[int]  # The row's attempt, then its position at each step that can make several rows of one.
    origin: int  # A 64-bit digest of its source row.
    cells: Cells
    vectors: dict[str, bytes] = msgspec.field(default_factory=dict)  # Packed float32, by a digest of how it was made.

    @property
    def attempt(self) -> int:
        return self.path[0]

    def with_cells(self, cells: Cells, *, position: int | None = None) -> "RecipeRow":
        """Return the row with these cells added. A step that can make several rows of one gives each a position."""
        path = self.path if position is None else [*self.path, position]
        return RecipeRow(path=path, origin=self.origin, cells=self.cells | cells, vectors=self.vectors)


class Rejection(NamedTuple):
    """What a step gives instead of a row that it keeps out of the dataset."""

    row: RecipeRow
    reason: str
    is_counted: bool = True  # A sample that only lost to a better one is not counted as rejected.


class RejectedRow(msgspec.Struct, array_like=True):
    """The stored form of a rejection."""

    attempt: int
    step: str
    reason: str
    cells: Cells


class RowBatch(msgspec.Struct):
    """A batch of rows as a step left it."""

    rows: list[RecipeRow] = msgspec.field(name="items")
    rejected: list[msgspec.Raw]  # An encoded `RejectedRow` for each that this step or an earlier one rejected.
    rejected_count: int = msgspec.field(name="faults")  # Only this step's rejections count.
    first_reason: str = msgspec.field(name="reason")


def write(store: Store, key: str, value: object) -> bool:
    """Store the value as compressed JSON, unless the key exists. Return whether this call stored it."""
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        stream.write(msgspec.json.encode(value))
    return records.write_bytes(store, key, sink.getvalue().to_pybytes())


def read(store: Store, key: str, kind: type[Value]) -> Value | None:
    data = records.read_bytes(store, key)
    if data is None:
        return None
    try:
        return msgspec.json.decode(pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(), type=kind)
    except (OSError, msgspec.DecodeError, pa.ArrowException):
        raise checksums.corrupt_record(key) from None


def require(store: Store, key: str, kind: type[Value]) -> Value:
    value = read(store, key, kind)
    if value is None:
        raise records.missing(key)
    return value
