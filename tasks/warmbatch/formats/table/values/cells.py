"""Converts a table's stored columns to Python values, for templates and for outputs that are text."""

from typing import Any, Literal

import msgspec
import pyarrow as pa
from pydantic_core import from_json

from warmbatch.formats.table.values.arrow_values import python_values
from warmbatch.formats.table.values.json_types import JsonType, arrow_type, conform
from warmbatch.formats.table.values.python_values import json_value
from warmbatch_worker.record import Record

Kind = Literal["CSV", "JSONL", "Parquet", "Arrow", "Excel"]


class Columns(Record, frozen=True):
    """What reading a job's whole table showed about it. It is stored with the job."""

    kind: Kind
    names: list[str]
    batch_count: int = msgspec.field(name="pieces")
    # Only a JSONL table has these, and its cells are stored as JSON text.
    json_types: dict[str, JsonType] = msgspec.field(default_factory=dict, name="shapes")


def prompt_values(table: pa.Table, name: str, columns: Columns) -> list[Any]:
    """Return a column as templates see it."""
    values = _values(table, name, columns)
    if columns.kind == "CSV":  # A line break in a cell is the same, whatever system saved it.
        return [cell and cell.replace("\r\n", "\n").replace("\r", "\n") for cell in values]
    return values


def json_values(table: pa.Table, name: str, columns: Columns) -> list[Any]:
    """Return a column in the types that JSON has."""
    values = _values(table, name, columns)
    return values if columns.kind == "CSV" else [json_value(value) for value in values]


def with_arrow_types(table: pa.Table, columns: Columns) -> pa.Table:
    """Return the table with each column of JSON text in the Arrow type that holds all its values."""
    for name, json_type in columns.json_types.items():
        values = [conform(value, json_type) for value in _values(table, name, columns)]
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values, arrow_type(json_type)))
    return table


def _values(table: pa.Table, name: str, columns: Columns) -> list[Any]:
    if name in columns.json_types:
        return [cell and from_json(cell) for cell in table[name].to_pylist()]
    field = table.schema.field(name)
    values = python_values(table[name], field)
    return [_as_typed(value, field.type) for value in values] if columns.kind == "Excel" else values


def _as_typed(value: Any, column_type: pa.DataType) -> Any:
    """Undo the widening of a workbook's cell to its column's type, so that no prompt depends on other rows."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value)
    return value and value.removesuffix("T00:00:00") if pa.types.is_timestamp(column_type) else value
