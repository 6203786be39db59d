"""An Arrow column as Python values, by one rule for each type that holds at any depth.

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
    """Times become ISO 8601 text, bytes become base64, and structs and maps become dicts."""
    converter = _Converter(has_intervals=INTERVALS in (field.metadata or {}))
    return [value for chunk in column.chunks for value in converter.values(chunk, field)]


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind))


def is_bytes(kind: pa.DataType) -> bool:
    is_variable = types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
    return bool(is_variable or types.is_fixed_size_binary(kind))


def is_list(kind: pa.DataType) -> bool:
    is_view = types.is_list_view(kind) or types.is_large_list_view(kind)
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or is_view)


class _Converter:
    def __init__(self, has_intervals: bool) -> None:
        self._has_intervals = has_intervals

    def values(self, array: pa.Array, field: pa.Field | None = None) -> list[Any]:
        extension, settings = _extension_of(array.type, field)
        if isinstance(array, pa.FixedShapeTensorArray):
            return [flat and _shaped(flat, array.type) for flat in self.values(array.storage)]
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        kind = array.type
        if not len(array):
            return []
        if extension == "arrow.uuid":
            return _each(array, lambda data: str(uuid.UUID(bytes=data)))
        if extension == "arrow.bool8":
            return _each(array, bool)
        if extension == "pandas.period":
            frequency = json.loads(settings)["freq"]
            return _each(array, lambda ordinal: times.period_text(ordinal, frequency))
        if types.is_dictionary(kind):
            return _each(array.indices, self.values(array.dictionary).__getitem__)
        if types.is_struct(kind):
            return self._structs(array)
        if types.is_map(kind):
            return [None if pairs is None else _as_map(pairs) for pairs in _lists(array, self._pairs)]
        if is_list(kind):
            return _lists(array, lambda items: self.values(items, kind.value_field))
        if self._has_intervals and kind == pa.binary(_INTERVAL.size):
            return _each(array, _interval_text)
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
        keys, items = (self.values(entries.field(at), field) for at, field in enumerate(entries.type))
        return list(zip(keys, items, strict=True))


def _extension_of(kind: pa.DataType, field: pa.Field | None) -> tuple[str, bytes]:
    """Return the extension type's name and settings. They are the field's metadata unless its library is loaded."""
    if isinstance(kind, pa.ExtensionType):
        return kind.extension_name, kind.__arrow_ext_serialize__()
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name, b""
    metadata = (field.metadata if field is not None else None) or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _each(array: pa.Array, convert: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else convert(value) for value in array.to_pylist()]


def _lists(array: pa.Array, convert: Callable[[pa.Array], list[Any]]) -> list[Any]:
    """Convert the items of all the lists at once. A slice of an array still holds the items of the whole."""
    if types.is_fixed_size_list(array.type):
        starts = [(array.offset + at) * array.type.list_size for at in range(len(array))]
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


def _shaped(flat: list[Any], kind: pa.FixedShapeTensorType) -> Any:
    return np.array(flat, dtype=object).reshape(kind.shape).transpose(kind.permutation).tolist()


def _as_map(pairs: list[tuple[Any, Any]]) -> Any:
    """Return a dict, or a list of pairs where a dict would lose one of them."""
    has_plain_keys = not any(isinstance(key, list | dict) or key != key for key, _ in pairs)
    if has_plain_keys and len(mapping := dict(pairs)) == len(pairs):
        return mapping
    return [list(pair) for pair in pairs]


def _scalars(array: pa.Array) -> list[Any]:
    kind = array.type
    if is_text(kind):
        return _texts(array)
    if is_bytes(kind):
        return _each(array, lambda data: base64.b64encode(data).decode())
    if types.is_temporal(kind):
        return _each(array.view(pa.int32() if kind.bit_width == 32 else pa.int64()), _time_rule(kind))
    # A narrow float stands for the shortest decimal that rounds to it: 0.1, and not 0.10000000149011612.
    if types.is_float32(kind):
        array = array.cast(pa.string()).cast(pa.float64())
    elif types.is_float16(kind):
        shortest = array.to_numpy(zero_copy_only=False).astype(str).astype(float)
        array = pa.array(shortest, mask=array.is_null().to_numpy(zero_copy_only=False))
    return list(array.to_pylist())


def _texts(array: pa.Array) -> list[Any]:
    try:
        return list(array.to_pylist())
    except UnicodeDecodeError:  # Nothing makes the writer of a Parquet file check its text.
        return _each(array.cast(pa.large_binary()), _decoded)


def _decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Unreadable(data.decode(errors="backslashreplace"), "has bytes that are not UTF-8; correct the cell")


def _interval_text(data: bytes) -> str:
    months, days, milliseconds = _INTERVAL.unpack(data)
    return times.interval_text(months, days, milliseconds, "ms")


def _time_rule(kind: pa.DataType) -> Callable[[int], str]:
    if types.is_date32(kind):
        return times.date_text
    if types.is_date64(kind):
        return lambda count: times.date_text(count // _DAY_MILLISECONDS)
    unit = kind.unit
    if types.is_time(kind):
        return lambda count: times.time_text(count, unit)
    if types.is_duration(kind):
        return lambda count: times.duration_text(count, unit)
    zone = kind.tz
    return lambda count: times.timestamp_text(count, unit, zone)
