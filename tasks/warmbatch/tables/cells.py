"""A table's stored columns as Python values: for templates, and for outputs that are text."""

import base64
from contextlib import suppress
from typing import Any, Literal

import msgspec
import pyarrow as pa
from pydantic_core import from_json

from warmbatch.tables.shapes import Shape, arrow_type, conform
from warmbatch_worker.record import Record

Kind = Literal["CSV", "JSONL", "Parquet"]


class Columns(Record, frozen=True):
    """What a job's table turned out to be."""

    kind: Kind
    names: list[str]
    pieces: int
    shapes: dict[str, Shape] = msgspec.field(default_factory=dict)  # Of a JSONL table, whose cells are JSON text.


def plain_values(table: pa.Table, name: str, columns: Columns) -> list[Any]:
    """Only what JSON has: times are in ISO 8601, decimals are text, and bytes are in base64."""
    column = table[name]
    if name in columns.shapes:
        return [cell and from_json(cell) for cell in column.to_pylist()]
    if _is_plain(column.type):
        return _python(column)
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        return _times(column)
    return [_plain(value) for value in _python(column.cast(_with_times_as_text(column.type), safe=False))]


def typed(table: pa.Table, columns: Columns) -> pa.Table:
    for name, shape in columns.shapes.items():
        values = [conform(value, shape) for value in plain_values(table, name, columns)]
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values, arrow_type(shape)))
    return table


def _python(column: pa.ChunkedArray) -> list[Any]:
    """Parquet can hold what Python cannot, such as text that is not UTF-8."""

    def one(cell: pa.Scalar) -> Any:
        with suppress(ValueError, OverflowError):
            return cell.as_py()
        return cell.as_buffer().to_pybytes().decode(errors="replace") if hasattr(cell, "as_buffer") else None

    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        return [one(cell) for cell in column]


def _is_plain(kind: pa.DataType) -> bool:
    tests = pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean
    return any(test(kind) for test in tests)


def _times(column: pa.ChunkedArray) -> list[Any]:
    """Through Arrow's own text, since Python's times end at microseconds and at the year 9999."""
    unit = f" {column.type.unit}" if pa.types.is_duration(column.type) else ""
    texts = column.cast(pa.string()).to_pylist()
    return [text and _without_zero_fraction(text.replace(" ", "T")) + unit for text in texts]


def _without_zero_fraction(text: str) -> str:
    whole, point, rest = text.partition(".")
    zone = rest.lstrip("0123456789")
    fraction = rest.removesuffix(zone).rstrip("0")
    return whole + point * bool(fraction) + fraction + zone


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Inside lists and structs, times become text before Python sees them."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(kind.value_field.with_type(_with_times_as_text(kind.value_type)))
    return pa.string() if pa.types.is_timestamp(kind) or pa.types.is_date(kind) else kind


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if value is None or isinstance(value, str | int | float):
        return value
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
