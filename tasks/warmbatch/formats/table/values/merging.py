"""Changes columns' types but never their values: to one schema for a folder's files, and to one that Parquet takes."""

import pyarrow as pa
from pyarrow import types

from warmbatch.formats.table.values.arrow_values import is_bytes, is_list, is_text


class TypeConflict(Exception):
    """No type holds a column's values from two files as they are."""


def merge_schemas(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    """Return a schema that holds the values of both. A column that a file lacks is null there."""
    if one.equals(other):
        return one
    return pa.schema(_merge_fields(list(one), list(other)))


def for_parquet(schema: pa.Schema) -> pa.Schema:
    """Return a schema that Arrow can write. It cannot write the views that Polars puts in structs and categories."""
    return pa.schema([_without_views(field, in_struct=False) for field in schema], schema.metadata)


def in_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with exactly the schema's columns and types."""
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
                raise TypeConflict(f"{field.name!r} has a {column.type} that does not fit {field.type}") from error
    return pa.Table.from_arrays(columns, schema=schema)


def _without_views(field: pa.Field, in_struct: bool) -> pa.Field:
    data_type = field.type
    if in_struct and (types.is_string_view(data_type) or types.is_binary_view(data_type)):
        return field.with_type(pa.large_string() if is_text(data_type) else pa.large_binary())
    if types.is_dictionary(data_type) and types.is_string_view(data_type.value_type):
        return field.with_type(pa.dictionary(data_type.index_type, pa.large_string(), data_type.ordered))
    if types.is_struct(data_type):
        return field.with_type(pa.struct([_without_views(child, in_struct=True) for child in data_type]))
    if is_list(data_type) and (item := _without_views(data_type.value_field, in_struct)) != data_type.value_field:
        return field.with_type(pa.list_(item))
    if types.is_map(data_type) and (item := _without_views(data_type.item_field, in_struct)) != data_type.item_field:
        return field.with_type(pa.map_(data_type.key_field, item))
    return field


def _merge_fields(one: list[pa.Field], other: list[pa.Field]) -> list[pa.Field]:
    merged = {field.name: field.with_nullable(True) for field in one}
    for field in other:
        known = merged.setdefault(field.name, field.with_nullable(True))
        try:
            merged[field.name] = known.with_type(_merge_types(known.type, field.type))
        except TypeConflict:
            raise TypeConflict(f"{field.name!r} is {known.type} in one and {field.type} in another") from None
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
    """Merge as Arrow does, but not text with bytes, nor decimals or narrow floats with doubles: that changes values."""
    if any(
        is_text(data_type) or types.is_float16(data_type) or types.is_float32(data_type) for data_type in (one, other)
    ):
        raise TypeConflict
    if pa.float64() in (one, other) and not (types.is_integer(one) or types.is_integer(other)):
        raise TypeConflict
    try:
        schemas = [pa.schema({"cell": one}), pa.schema({"cell": other})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        raise TypeConflict from None


def _widened(array: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast the array. A nested one is rebuilt, since Arrow cannot cast one that holds a field of the null type."""
    if array.type == data_type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), data_type)
    if types.is_dictionary(array.type) and types.is_dictionary(data_type):
        indices, values = array.indices.cast(data_type.index_type), array.dictionary.cast(data_type.value_type)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=data_type.ordered)
    if types.is_dictionary(array.type):
        return _widened(array.dictionary_decode(), data_type)
    if types.is_struct(data_type):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        children = [_widened(own.get(field.name, pa.nulls(len(array))), field.type) for field in data_type]
        return pa.StructArray.from_arrays(children, fields=list(data_type), mask=array.is_null())
    if types.is_list(data_type):
        ends = array.value_lengths().fill_null(0).to_numpy().cumsum()
        items = _widened(array.flatten(), data_type.value_type)
        return pa.ListArray.from_arrays(pa.array([0, *ends], pa.int32()), items, data_type, mask=array.is_null())
    if types.is_map(data_type):
        keys, items = _widened(array.keys, data_type.key_type), _widened(array.items, data_type.item_type)
        return pa.MapArray.from_arrays(array.offsets.to_numpy(), keys, items, data_type, mask=array.is_null())
    return array.cast(data_type)
