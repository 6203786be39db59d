"""Converts an Arrow column to Python values, by one rule for each type that holds at any depth.

Arrow's own `to_pylist` differs with whether pandas is installed, and fails on values that Parquet can hold.
"""

import base64
import json
import struct
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from warmbatch.formats.table.values import times
from warmbatch.formats.table.values.python_values import Unreadable

# Arrow reads Parquet's intervals as plain bytes, so the reader marks their column with this metadata.
INTERVALS = b"warmbatch:intervals"

_INTERVAL = struct.Struct("<III")
_DAY_MILLISECONDS = 86_400_000
_VARIANT_FIELDS = ({"metadata", "value"}, {"metadata", "typed_value"}, {"metadata", "value", "typed_value"})


def python_values(column: pa.ChunkedArray, field: pa.Field) -> list[Any]:
    """Return the values. Times become ISO 8601 text, bytes become base64, and structs and maps become dicts."""
    converter = _Converter(has_intervals=INTERVALS in (field.metadata or {}))
    return [value for chunk in column.chunks for value in converter.values(chunk, field)]


def is_text(data_type: pa.DataType) -> bool:
    return bool(types.is_string(data_type) or types.is_large_string(data_type) or types.is_string_view(data_type))


def is_bytes(data_type: pa.DataType) -> bool:
    is_variable = types.is_binary(data_type) or types.is_large_binary(data_type) or types.is_binary_view(data_type)
    return bool(is_variable or types.is_fixed_size_binary(data_type))


def is_list(data_type: pa.DataType) -> bool:
    is_view = types.is_list_view(data_type) or types.is_large_list_view(data_type)
    return bool(
        types.is_list(data_type) or types.is_large_list(data_type) or types.is_fixed_size_list(data_type) or is_view
    )


class _Converter:
    def __init__(self, has_intervals: bool) -> None:
        self._has_intervals = has_intervals

    def values(self, array: pa.Array, field: pa.Field | None = None) -> list[Any]:
        extension, settings = _extension_of(array.type, field)
        if isinstance(array, pa.FixedShapeTensorArray):
            return [flat and _shaped(flat, array.type) for flat in self.values(array.storage)]
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        data_type = array.type
        if not len(array):
            return []
        if extension == "arrow.uuid":
            return _convert_each(array, lambda data: str(uuid.UUID(bytes=data)))
        if extension == "arrow.bool8":
            return _convert_each(array, bool)
        if extension == "pandas.period":
            frequency = json.loads(settings)["freq"]
            return _convert_each(array, lambda ordinal: times.period_text(ordinal, frequency))
        if types.is_dictionary(data_type):
            return _convert_each(array.indices, self.values(array.dictionary).__getitem__)
        if types.is_struct(data_type):
            return self._structs(array)
        if types.is_map(data_type):
            return [None if pairs is None else _as_map(pairs) for pairs in _lists(array, self._pairs)]
        if is_list(data_type):
            return _lists(array, lambda items: self.values(items, data_type.value_field))
        if self._has_intervals and data_type == pa.binary(_INTERVAL.size):
            return _convert_each(array, _interval_text)
        return _scalars(array)

    def _structs(self, array: pa.StructArray) -> list[Any]:
        names = [field.name for field in array.type]
        columns = [self.values(child, field) for child, field in zip(array.flatten(), array.type, strict=True)]
        rows = [_as_map(list(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
        if set(names) in _VARIANT_FIELDS and is_bytes(array.type.field("metadata").type):
            reason = "is a Parquet variant, which cannot be decoded; cast it to JSON or to a struct"
            rows = [Unreadable(json.dumps(row, default=str), reason) for row in rows]
        return [None if is_null else row for row, is_null in zip(rows, array.is_null().to_pylist(), strict=True)]

    def _pairs(self, entries: pa.StructArray) -> list[Any]:
        keys, items = (self.values(entries.field(index), field) for index, field in enumerate(entries.type))
        return list(zip(keys, items, strict=True))


def _extension_of(data_type: pa.DataType, field: pa.Field | None) -> tuple[str, bytes]:
    """Return the extension type's name and settings. They are the field's metadata unless its library is loaded."""
    if isinstance(data_type, pa.ExtensionType):
        return data_type.extension_name, data_type.__arrow_ext_serialize__()
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.extension_name, b""
    metadata = (field.metadata if field is not None else None) or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _convert_each(array: pa.Array, convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _lists(array: pa.Array, convert: Callable[[pa.Array], list[Any]]) -> list[Any]:
    """Convert the items of all the lists at once. A slice of an array still holds the items of the whole."""
    if types.is_fixed_size_list(array.type):
        starts = [(array.offset + index) * array.type.list_size for index in range(len(array))]
        ends = [start + array.type.list_size for start in starts]
    elif isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        starts = array.offsets.to_pylist()
        ends = [start + size for start, size in zip(starts, array.sizes.to_pylist(), strict=True)]
    else:
        offsets = array.offsets.to_pylist()
        starts, ends = offsets[:-1], offsets[1:]
    first = min(starts)
    items = convert(array.values.slice(first, max(ends) - first))
    spans = zip(starts, ends, array.is_null().to_pylist(), strict=True)
    return [None if is_null else items[start - first : end - first] for start, end, is_null in spans]


def _shaped(flat: list[Any], data_type: pa.FixedShapeTensorType) -> Any:
    return np.array(flat, dtype=object).reshape(data_type.shape).transpose(data_type.permutation).tolist()


def _as_map(pairs: list[tuple[Any, Any]]) -> Any:
    """Return a dict, or a list of pairs where a dict would lose one of them."""
    has_plain_keys = not any(isinstance(key, list | dict) or key != key for key, _ in pairs)
    if has_plain_keys and len(mapping := dict(pairs)) == len(pairs):
        return mapping
    return [list(pair) for pair in pairs]


def _scalars(array: pa.Array) -> list[Any]:
    data_type = array.type
    if is_text(data_type):
        return _texts(array)
    if is_bytes(data_type):
        return _convert_each(array, lambda data: base64.b64encode(data).decode())
    if types.is_temporal(data_type):
        return _convert_each(
            array.view(pa.int32() if data_type.bit_width == 32 else pa.int64()), _time_converter(data_type)
        )
    # A narrow float stands for the shortest decimal that rounds to it: 0.1, and not 0.10000000149011612.
    if types.is_float32(data_type):
        array = array.cast(pa.string()).cast(pa.float64())
    elif types.is_float16(data_type):
        shortest = array.to_numpy(zero_copy_only=False).astype(str).astype(float)
        array = pa.array(shortest, mask=array.is_null().to_numpy(zero_copy_only=False))
    return list(array.to_pylist())


def _texts(array: pa.Array) -> list[Any]:
    try:
        return list(array.to_pylist())
    except UnicodeDecodeError:  # Nothing makes the writer of a Parquet file check its text.
        return _convert_each(array.cast(pa.large_binary()), _decoded)


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Unreadable(data.decode(errors="backslashreplace"), "has bytes that are not UTF-8; correct the cell")


def _interval_text(data: bytes) -> str:
    months, days, milliseconds = _INTERVAL.unpack(data)
    return times.interval_text(months, days, milliseconds, "ms")


def _time_converter(data_type: pa.DataType) -> Callable[[int], str]:
    if types.is_date32(data_type):
        return times.date_text
    if types.is_date64(data_type):
        return lambda count: times.date_text(count // _DAY_MILLISECONDS)
    unit = data_type.unit
    if types.is_time(data_type):
        return lambda count: times.time_text(count, unit)
    if types.is_duration(data_type):
        return lambda count: times.duration_text(count, unit)
    zone = data_type.tz
    return lambda count: times.timestamp_text(count, unit, zone)
