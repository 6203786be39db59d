"""pandas saves an index that counts in even steps as metadata alone. One with a name becomes a column again."""

import json
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from warmbatch.formats.table.readers.rebatching import MeasuredBatch
from warmbatch.formats.table.record_batches import CELL_BYTES

Batches = Iterator[MeasuredBatch]

_INDEX_CELL_BYTES = 8 + CELL_BYTES


def with_index_column(schema: pa.Schema, batches: Batches, rows: int) -> tuple[pa.Schema, Batches]:
    """Return the schema and the batches with such an index as their last column, or else as they are."""
    with suppress(KeyError, TypeError, ValueError):  # Most files have no such index.
        described = json.loads(schema.metadata[b"pandas"])
        (index,) = described["index_columns"]
        name = index["name"]
        values = range(index["start"], index["stop"], index["step"])
        # Each part of a partitioned frame describes the index of the whole, which pandas then ignores too.
        if isinstance(name, str) and name not in schema.names and len(values) == rows:
            described["index_columns"] = [name]
            described["columns"].append(
                {"name": name, "field_name": name, "pandas_type": "int64", "numpy_type": "int64", "metadata": None}
            )
            metadata = schema.metadata | {b"pandas": json.dumps(described)}
            return schema.append(pa.field(name, pa.int64())).with_metadata(metadata), _numbered(batches, name, values)
    return schema, batches


def _numbered(batches: Batches, name: str, values: range) -> Batches:
    for batch, row_bytes in batches:
        numbered = batch.append_column(name, pa.array(values[: len(batch)], pa.int64()))
        yield MeasuredBatch(numbered, row_bytes + _INDEX_CELL_BYTES)
        values = values[len(batch) :]
