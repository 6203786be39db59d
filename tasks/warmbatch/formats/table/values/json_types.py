"""The one type that holds a set of JSON values: those of a JSONL column, or all that a JSON schema allows.

A shape is the name of a plain type, a list of one shape, or a dict of shapes. What no type holds is kept as JSON text.
"""

import math
import sys
from functools import reduce
from itertools import count
from typing import Any

import msgspec
import pyarrow as pa

from warmbatch.formats.table.values.python_values import json_value

Shape = Any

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
_MOST_FIELDS = 256  # With more, the keys are data.
_DEEPEST = 16
_MOST_VISITS = 2000  # Definitions that name each other unfold beyond any use.


def shape_of(value: Any, depth: int = 0) -> Shape:
    if isinstance(value, float) and math.isnan(value):  # A data frame's gap.
        return "null"
    if plain := _BY_TYPE.get(type(value)):
        return plain
    if isinstance(value, int):
        return "integer" if abs(value) <= 2**53 else "long" if -(2**63) <= value < 2**63 else "json"
    if depth >= _DEEPEST:
        return "json"
    if isinstance(value, list):
        return [reduce(join, (shape_of(item, depth + 1) for item in value), "null")]
    return _struct({name: shape_of(item, depth + 1) for name, item in value.items()})


def join(one: Shape, other: Shape) -> Shape:
    if one == other or other == "null":
        return one
    if one == "null":
        return other
    if isinstance(one, list) and isinstance(other, list):
        return [join(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        return _struct({name: join(one.get(name, "null"), other.get(name, "null")) for name in one | other})
    return _MIXES.get(frozenset((one, other)), "json") if isinstance(one, str) and isinstance(other, str) else "json"


def shape_of_schema(root: Any) -> Shape:
    visits = count()

    def walk(schema: Any, followed: tuple[str, ...]) -> Shape:
        if not isinstance(schema, dict) or next(visits) > _MOST_VISITS:
            return "json"
        if isinstance(reference := schema.get("$ref"), str):
            is_endless = reference in followed or len(followed) >= _DEEPEST or not reference.startswith("#/")
            return "json" if is_endless else walk(_pointed(root, reference), (*followed, reference))
        if "const" in schema or "enum" in schema:
            return reduce(join, map(shape_of, schema.get("enum") or [schema.get("const")]))
        kind = schema.get("type") or ("object" if "properties" in schema else None)
        wrapped = schema["allOf"] if len(schema.get("allOf", ())) == 1 else []
        branches = schema.get("anyOf") or schema.get("oneOf") or wrapped
        if isinstance(kind, list) or (branches and not kind):
            options = [schema | {"type": each} for each in kind] if isinstance(kind, list) else branches
            return reduce(join, (walk(option, followed) for option in options), "null")
        if kind == "array":
            first = schema.get("prefixItems", [])
            has_more = schema.get("items") is not False and schema.get("maxItems", math.inf) > len(first)
            items = [*first, *[schema.get("items")] * has_more]
            return [reduce(join, (walk(item, followed) for item in items), "null")]
        if kind == "object":
            fields = schema.get("properties", {})
            return _struct({name: walk(field, followed) for name, field in fields.items()}) or "json"
        return kind if kind in _PLAIN else "json"

    return walk(root, ())


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict):  # Parquet has no empty struct.
        return pa.struct({name: arrow_type(field) for name, field in shape.items()}) if shape else pa.string()
    return _PLAIN[shape]


def conform(value: Any, shape: Shape) -> Any:
    """As its Arrow type takes it. A model's value that the type cannot hold becomes null; its text has it."""
    if value is None:
        return None
    if shape in ("json", {}):
        return msgspec.json.encode(json_value(value)).decode()
    if isinstance(shape, list):
        return [conform(item, shape[0]) for item in value] if isinstance(value, list) else None
    if isinstance(shape, dict):
        return {name: conform(value.get(name), shape[name]) for name in shape} if isinstance(value, dict) else None
    if type(value) not in (int, float):
        return value if _BY_TYPE.get(type(value)) == shape else None
    if shape in ("integer", "long"):
        return int(value) if -(2**63) <= value < 2**63 and value == int(value) else None
    fits = not math.isnan(value) if isinstance(value, float) else abs(value) <= sys.float_info.max
    return float(value) if shape == "number" and fits else None


def _struct(fields: dict[str, Shape]) -> Shape:
    return fields if len(fields) <= _MOST_FIELDS else "json"


def _pointed(root: Any, reference: str) -> Any:
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
