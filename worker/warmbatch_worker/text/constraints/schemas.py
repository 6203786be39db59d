"""Finds the way around a JSON schema."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
# Keywords whose value is a map of schemas, and those whose value is a schema or a list of them.
MAP_KEYWORDS = ("properties", "patternProperties", *DEFINITIONS)
SCHEMA_KEYWORDS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
)


def children(schema: Schema, with_definitions: bool = True) -> Iterator[Schema]:
    for keyword, value in schema.items():
        if keyword in MAP_KEYWORDS and isinstance(value, dict) and (with_definitions or keyword not in DEFINITIONS):
            found = list(value.values())
        elif keyword in SCHEMA_KEYWORDS:
            found = value if isinstance(value, list) else [value]
        else:
            continue
        yield from (child for child in found if isinstance(child, dict))


def subschemas(root: Any) -> Iterator[Schema]:
    """Yield the schema, each schema within it, and each that a `$ref` names in some other place."""
    waiting = [root]
    seen = set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += children(schema)
            if isinstance(schema.get("$ref"), str):
                waiting.append(resolve(root, schema["$ref"]))


def resolve(root: Any, reference: str) -> Any:
    """Return what a `$ref` names. Raises `ValueError` unless that is a part of the same schema."""
    base, _, pointer = reference.partition("#")
    target = root
    try:
        if base not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
            return _named(root, reference)
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key)] if isinstance(target, list) else target[key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the `$ref` {reference[:80]!r} names no part of the schema") from None
    return target


def _named(root: Schema, reference: str) -> Schema:
    """Return the definition that has the reference as its `$id` or `$anchor`."""
    for keyword in DEFINITIONS:
        for schema in children({keyword: root.get(keyword)}):
            if reference in (schema.get("$id"), f"#{schema.get('$anchor')}"):
                return schema
    raise LookupError(reference)
