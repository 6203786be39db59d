"""The one type that holds a set of JSON values: those of a JSONL column, or all that a JSON schema allows.

A JSON type is the name of a plain type, a list of one JSON type, or a dict of them. Values that no type can hold
together have the type "json", and are kept as JSON text.
"""

import math
import sys
from functools import reduce
from itertools import count
from typing import Any

import msgspec
import pyarrow as pa

from warmbatch.formats.table.values.python_values import json_value

JsonType = Any

_PLAIN = {
    "null": pa.string(),
    "string": pa.string(),
    "json": pa.string(),
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "long": pa.int64(),  # Too large for a float to hold exactly.
    "number": pa.float64(),
}
_BY_TYPE = {type(None): "null", str: "string", bool: "boolean", float: "number"}
_MIXES = {frozenset(("integer", "number")): "number", frozenset(("integer", "long")): "long"}
_MAX_FIELDS = 256  # With more, the keys are data.
_MAX_DEPTH = 16
_MAX_VISITS = 2000  # Definitions that name each other unfold beyond any use.


def json_type_of(value: Any, depth: int = 0) -> JsonType:
    if isinstance(value, float) and math.isnan(value):  # Data frames write NaN for a gap.
        return "null"
    if plain := _BY_TYPE.get(type(value)):
        return plain
    if isinstance(value, int):
        if abs(value) <= 2**53:
            return "integer"
        return "long" if -(2**63) <= value < 2**63 else "json"
    if depth >= _MAX_DEPTH:
        return "json"
    if isinstance(value, list):
        return [reduce(common_type, (json_type_of(item, depth + 1) for item in value), "null")]
    return _struct({name: json_type_of(item, depth + 1) for name, item in value.items()})


def common_type(one: JsonType, other: JsonType) -> JsonType:
    """Return the narrowest type that holds the values of both."""
    if one == other or other == "null":
        return one
    if one == "null":
        return other
    if isinstance(one, list) and isinstance(other, list):
        return [common_type(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        return _struct({name: common_type(one.get(name, "null"), other.get(name, "null")) for name in one | other})
    return _MIXES.get(frozenset((one, other)), "json") if isinstance(one, str) and isinstance(other, str) else "json"


def json_type_of_schema(root: Any) -> JsonType:
    """Return the type that holds every value which the JSON schema allows."""
    visits = count()

    def walk(schema: Any, followed: tuple[str, ...]) -> JsonType:
        if not isinstance(schema, dict) or next(visits) > _MAX_VISITS:
            return "json"
        if isinstance(reference := schema.get("$ref"), str):
            is_endless = reference in followed or len(followed) >= _MAX_DEPTH or not reference.startswith("#/")
            return "json" if is_endless else walk(_resolve_reference(root, reference), (*followed, reference))
        if "const" in schema or "enum" in schema:
            return reduce(common_type, map(json_type_of, schema.get("enum") or [schema.get("const")]))
        kind = schema.get("type") or ("object" if "properties" in schema else None)
        wrapped = schema["allOf"] if len(schema.get("allOf", ())) == 1 else []
        branches = schema.get("anyOf") or schema.get("oneOf") or wrapped
        if isinstance(kind, list) or (branches and not kind):
            options = [schema | {"type": each} for each in kind] if isinstance(kind, list) else branches
            return reduce(common_type, (walk(option, followed) for option in options), "null")
        if kind == "array":
            first = schema.get("prefixItems", [])
            has_more = schema.get("items") is not False and schema.get("maxItems", math.inf) > len(first)
            items = [*first, schema.get("items")] if has_more else first
            return [reduce(common_type, (walk(item, followed) for item in items), "null")]
        if kind == "object":
            fields = schema.get("properties", {})
            return _struct({name: walk(field, followed) for name, field in fields.items()}) or "json"
        return kind if kind in _PLAIN else "json"

    return walk(root, ())


def arrow_type(json_type: JsonType) -> pa.DataType:
    if isinstance(json_type, list):
        return pa.list_(arrow_type(json_type[0]))
    if isinstance(json_type, dict):  # Parquet has no empty struct.
        return pa.struct({name: arrow_type(field) for name, field in json_type.items()}) if json_type else pa.string()
    return _PLAIN[json_type]


def conform(value: Any, json_type: JsonType) -> Any:
    """Return the value as its Arrow type takes it. One that does not fit becomes null; the answer's text has it."""
    if value is None:
        return None
    if json_type in ("json", {}):
        return msgspec.json.encode(json_value(value)).decode()
    if isinstance(json_type, list):
        return [conform(item, json_type[0]) for item in value] if isinstance(value, list) else None
    if isinstance(json_type, dict):
        return (
            {name: conform(value.get(name), json_type[name]) for name in json_type} if isinstance(value, dict) else None
        )
    if type(value) not in (int, float):
        return value if _BY_TYPE.get(type(value)) == json_type else None
    if json_type in ("integer", "long"):
        return int(value) if -(2**63) <= value < 2**63 and value == int(value) else None
    fits = not math.isnan(value) if isinstance(value, float) else abs(value) <= sys.float_info.max
    return float(value) if json_type == "number" and fits else None


def _struct(fields: dict[str, JsonType]) -> JsonType:
    return fields if len(fields) <= _MAX_FIELDS else "json"


def _resolve_reference(root: Any, reference: str) -> Any:
    """Return the part of the schema that a `$ref` points to, or None."""
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
