"""Changes columns' types but never their values: to one schema for a folder's files, and to one that Parquet takes."""

import pyarrow as pa
from pyarrow import types

from warmbatch.formats.table.values.arrow_values import is_bytes, is_list, is_text


class Disagreement(Exception):
    """No type holds a column's values from two files as they are."""


def merge_schemas(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    """A column that a file lacks is null there."""
    if one.equals(other):
        return one
    return pa.schema(_merge_fields(list(one), list(other)))


def for_parquet(schema: pa.Schema) -> pa.Schema:
    """Arrow cannot write a struct that holds string or binary views, as Polars makes them."""
    return pa.schema([_without_views(field, in_struct=False) for field in schema], schema.metadata)


def in_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema.equals(schema, check_metadata=True):
        return table
    own = set(table.column_names)
    columns = []
    for field in schema:
        if field.name not in own:
            columns.append(pa.nulls(len(table), field.type))
        elif (column := table[field.name]).type == field.type:
            columns.append(column)
        else:
            try:
                columns.append(pa.chunked_array([_widened(chunk, field.type) for chunk in column.chunks], field.type))
            except pa.ArrowException as error:
                raise Disagreement(f"{field.name!r} has a {column.type} that does not fit {field.type}") from error
    return pa.Table.from_arrays(columns, schema=schema)


def _without_views(field: pa.Field, in_struct: bool) -> pa.Field:
    kind = field.type
    if in_struct and (types.is_string_view(kind) or types.is_binary_view(kind)):
        return field.with_type(pa.large_string() if is_text(kind) else pa.large_binary())
    if types.is_struct(kind):
        return field.with_type(pa.struct([_without_views(child, in_struct=True) for child in kind]))
    if is_list(kind) and (item := _without_views(kind.value_field, in_struct)) != kind.value_field:
        return field.with_type(pa.list_(item))
    if types.is_map(kind) and (item := _without_views(kind.item_field, in_struct)) != kind.item_field:
        return field.with_type(pa.map_(kind.key_field, item))
    return field


def _merge_fields(one: list[pa.Field], other: list[pa.Field]) -> list[pa.Field]:
    merged = {field.name: field.with_nullable(True) for field in one}
    for field in other:
        known = merged.setdefault(field.name, field.with_nullable(True))
        try:
            merged[field.name] = known.with_type(_merge_types(known.type, field.type))
        except Disagreement:
            raise Disagreement(f"{field.name!r} is {known.type} in one and {field.type} in another") from None
    return list(merged.values())


def _merge_types(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if types.is_dictionary(one):
        return _merge_types(one.value_type, other)
    if types.is_dictionary(other):
        return _merge_types(one, other.value_type)
    if is_text(one) and is_text(other):
        return pa.large_string()
    if is_bytes(one) and is_bytes(other):
        return pa.large_binary()
    if is_list(one) and is_list(other):
        return pa.list_(_merge_types(one.value_type, other.value_type))
    if types.is_map(one) and types.is_map(other):
        return pa.map_(_merge_types(one.key_type, other.key_type), _merge_types(one.item_type, other.item_type))
    if types.is_struct(one) and types.is_struct(other):
        return pa.struct(_merge_fields(list(one), list(other)))
    return _merge_scalars(one, other)


def _merge_scalars(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Arrow would also merge text with bytes, and decimals or narrow floats with doubles, which changes values."""
    if any(is_text(kind) or types.is_float16(kind) or types.is_float32(kind) for kind in (one, other)):
        raise Disagreement
    if pa.float64() in (one, other) and not (types.is_integer(one) or types.is_integer(other)):
        raise Disagreement
    try:
        schemas = [pa.schema({"cell": one}), pa.schema({"cell": other})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise Disagreement from None


def _widened(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Nested arrays are rebuilt, since Arrow cannot cast one that holds a field of the null type."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if types.is_dictionary(array.type):
        return _widened(array.dictionary_decode(), kind)
    if types.is_struct(kind):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children = [_widened(own.get(field.name, pa.nulls(len(array))), field.type) for field in kind]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=array.is_null())
    if types.is_list(kind):
        ends = array.value_lengths().fill_null(0).to_numpy().cumsum()
        items = _widened(array.flatten(), kind.value_type)
        return pa.ListArray.from_arrays(pa.array([0, *ends], pa.int32()), items, kind, mask=array.is_null())
    if types.is_map(kind):
        keys, items = _widened(array.keys, kind.key_type), _widened(array.items, kind.item_type)
        return pa.MapArray.from_arrays(array.offsets.to_numpy(), keys, items, kind, mask=array.is_null())
    return array.cast(kind)
