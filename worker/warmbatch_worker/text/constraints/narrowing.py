"""Rewrites a JSON schema, as Pydantic and Zod generate them, into one that llguidance can enforce.

An answer to the new schema satisfies the given one too, except for the keywords that `answers.py` checks afterwards.
"""

import json
import re
from itertools import permutations
from math import perm
from typing import Any

from warmbatch_worker.text.constraints import string_formats
from warmbatch_worker.text.constraints.lookarounds import plain_patterns, single_pattern
from warmbatch_worker.text.constraints.schemas import MAP_KEYWORDS, SCHEMA_KEYWORDS, Schema, resolve, subschemas
from warmbatch_worker.text.constraints.sizes import pattern_tokens

_OPEN_TO_MORE = {"additionalProperties", "minProperties", "unevaluatedProperties"}
_OF_NAMES = {"type", "pattern", "format", "minLength", "maxLength", "title", "description", "default", "examples"}
_ANNOTATIONS = {"deprecated", "discriminator", "example", "externalDocs", "markdownDescription", "nullable"}
# The keywords of bounds, with the side that each closes.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_BOUND = 2**53  # llguidance holds bounds as floats, and then as 64-bit integers.
_MAX_ARRANGEMENTS = 400
_ANY_CHARACTER = r"[\s\S]"


def narrowed(schema: Schema) -> Schema:
    """Return the schema as llguidance can enforce it. Raise `ValueError` for a part that cannot be rewritten."""
    result = _Narrower(schema).narrowed(schema)
    return result if isinstance(result, dict) else {"allOf": [result]}


class _Narrower:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._closes_objects = not any(map(_combines_objects, subschemas(root)))
        self._discriminators = _discriminators(root)

    def narrowed(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.narrowed(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") in ({}, True):  # Zod's `never`, and the absent value of its `optional`.
            return False
        # Pydantic leaves a discriminator that has a default out of `required`, and yet needs it to choose the branch.
        if tags := self._discriminators.get(id(schema), set()) & set(schema.get("properties", [])):
            schema = schema | {"required": list(dict.fromkeys([*schema.get("required", []), *sorted(tags)]))}
        schema = self._without_unique_items(self._without_property_names(schema))
        for keyword, value in schema.items():
            if keyword in MAP_KEYWORDS and isinstance(value, dict):
                schema[keyword] = {name: self.narrowed(each) for name, each in value.items()}
            elif keyword in SCHEMA_KEYWORDS:
                schema[keyword] = self.narrowed(value)
        for rewrite in (_without_annotations, _without_huge_bounds, _without_one_of, _with_plain_patterns):
            schema = rewrite(schema)
        return _closed(schema) if self._closes_objects else schema

    def _target(self, schema: Any) -> Any:
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            target = resolve(self._root, schema["$ref"])
            return target | _without(schema, "$ref") if isinstance(target, dict) else schema
        return schema

    def _without_property_names(self, schema: Schema) -> Schema:
        names = self._target(schema.get("propertyNames"))
        values = schema.get("additionalProperties", True)
        rest = _without(schema, "propertyNames")
        if names is True or (isinstance(names, dict) and names.keys() <= {"type", "title", "description"}):
            return rest
        if not isinstance(names, dict) or {"properties", "patternProperties"} & schema.keys():
            return schema
        if (allowed := _values_of(names)) is not None:
            listed = {name: values for name in allowed if isinstance(name, str)}
            return rest | {"properties": listed, "additionalProperties": False}
        if names.keys() - _OF_NAMES or (names.get("format") in string_formats.BUILT_IN and "pattern" not in names):
            return schema
        patterns = _patterns_of(names)
        if {"minLength", "maxLength"} & names.keys():
            patterns.append(f"^{_ANY_CHARACTER}{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$")
        if len(patterns) != 1:
            patterns = ["^" + "".join(f"(?={_ANY_CHARACTER}*(?:{pattern}))" for pattern in patterns)]
        return rest | {"patternProperties": {patterns[0]: values}, "additionalProperties": False}

    def _without_unique_items(self, schema: Schema) -> Schema:
        """Spell out the arrays of a few known values. Other arrays have their repeated items removed afterwards."""
        rest = _without(schema, "uniqueItems")
        values = _values_of(self._target(schema.get("items")))
        if schema.get("uniqueItems") is not True or values is None or {"anyOf", "oneOf", "prefixItems"} & schema.keys():
            return rest
        most = min(len(values), int(schema.get("maxItems", len(values))))
        lengths = range(int(schema.get("minItems", 0)), most + 1)
        if schema.get("type") != "array" or len(values) > _MAX_ARRANGEMENTS or most > 5:
            return rest | {"maxItems": most}
        if sum(perm(len(values), length) for length in lengths) > _MAX_ARRANGEMENTS:
            return rest | {"maxItems": most}
        return rest | {
            "anyOf": [{"const": list(items)} for length in lengths for items in permutations(values, length)]
        }


def _values_of(schema: Any) -> list[Any] | None:
    """Return the distinct values of a schema that lists them."""
    if not isinstance(schema, dict):
        return None
    if isinstance(schema.get("enum"), list):
        return list({json.dumps(value): value for value in schema["enum"]}.values())
    if "const" in schema:
        return [schema["const"]]
    if isinstance(branches := schema.get("anyOf"), list) and all(
        isinstance(b, dict) and "const" in b for b in branches
    ):
        return _values_of({"enum": [branch["const"] for branch in branches]})
    return None


def _without_annotations(schema: Schema) -> Schema:
    """Drop the annotations, since llguidance refuses a recursive reference beside any key that it does not know."""
    return {key: value for key, value in schema.items() if key not in _ANNOTATIONS and not key.startswith("x-")}


def huge_bounds(schema: Schema) -> list[str]:
    """Return the keywords of bounds that a grammar cannot hold exactly, such as those of int64 and float32."""
    return [key for key in _BOUNDS if isinstance(schema.get(key), int | float) and abs(schema[key]) > _LARGEST_BOUND]


def _without_huge_bounds(schema: Schema) -> Schema:
    """Drop the huge bounds. They are checked afterwards, which suits only a bound that an ordinary number keeps."""
    for keyword in huge_bounds(schema):
        if schema[keyword] * _BOUNDS[keyword] < 0:
            raise ValueError(f"`{keyword}` is {schema[keyword]}, which allows only numbers beyond {_LARGEST_BOUND:,}")
        schema = _without(schema, keyword)
    return schema


def _without_one_of(schema: Schema) -> Schema:
    """Turn `oneOf` into `anyOf`. llguidance takes it only if it can prove that the branches exclude each other."""
    if isinstance(schema.get("$ref"), str):
        schema = schema | {"$ref": re.sub(r"/oneOf(?=/\d)", "/anyOf", schema["$ref"])}
    if "oneOf" not in schema or "anyOf" in schema:
        return schema
    return _without(schema, "oneOf") | {"anyOf": schema["oneOf"]}


def _discriminators(root: Schema) -> dict[int, set[str]]:
    """Return the properties by which a union tells its branches apart, by the identity of each branch."""
    tags: dict[int, set[str]] = {}
    for union in subschemas(root):
        discriminator = union.get("discriminator")
        if not (isinstance(discriminator, dict) and isinstance(tag := discriminator.get("propertyName"), str)):
            continue
        waiting = [union]
        while waiting:
            if isinstance(branch := waiting.pop(), dict) and tag not in tags.setdefault(id(branch), set()):
                tags[id(branch)].add(tag)
                waiting += [*branch.get("oneOf", []), *branch.get("anyOf", [])]
                if isinstance(branch.get("$ref"), str):
                    waiting.append(resolve(root, branch["$ref"]))
    return tags


def _patterns_of(schema: Schema) -> list[str]:
    """Return the patterns that a string must match. Zod writes each format's definition beside it, as a pattern."""
    own = [schema["pattern"]] if isinstance(schema.get("pattern"), str) else []
    # Zod's base64url has no padding, where Pydantic's needs it, and its times may lack an offset.
    if own and schema.get("format") in (None, "base64url", "time", "regex"):
        return own
    pattern = string_formats.PATTERNS.get(str(schema.get("format", schema.get("contentEncoding"))))
    return [*own, f"^(?:{pattern})$"] if pattern else own


def _with_plain_patterns(schema: Schema) -> Schema:
    """Turn a string's format and patterns into patterns that llguidance can follow.

    A format that is not known describes the value and does not constrain it, as JSON Schema has it.
    """
    patterns = _patterns_of(schema)
    name = str(schema.get("format"))
    plain = [each for pattern in patterns for each in plain_patterns(_in_rusts_syntax(pattern))]
    result = _without(schema, "format")
    if (name := string_formats.NARROWER.get(name, name)) in string_formats.BUILT_IN:
        result["format"] = name
    if plain:
        result["pattern"] = plain[0]
    if plain[1:]:
        result["allOf"] = [*schema.get("allOf", []), *({"pattern": each} for each in plain[1:])]
    if isinstance(by_pattern := schema.get("patternProperties"), dict):
        result["patternProperties"] = {
            single_pattern(_in_rusts_syntax(pattern)): each for pattern, each in by_pattern.items()
        }
    return result


def _in_rusts_syntax(pattern: str) -> str:
    """Escape each `[` within a class. It is a character in a schema's pattern, and would open another class in Rust."""
    tokens = pattern_tokens(pattern)
    for at, token in enumerate(tokens):
        if token.startswith("[") and "[:" not in token[1:] and "&&" not in token:
            tokens[at] = "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", token[1:])
    return "".join(tokens)


def _closed(schema: Schema) -> Schema:
    """Allow an object only the properties that it names, unless it says otherwise."""
    listed = schema.get("properties", {})
    required = schema.get("required", [])
    if not {"properties", "patternProperties"} & schema.keys() or _OPEN_TO_MORE & schema.keys():
        return schema
    if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
        return {"type": "object"} | schema | {"additionalProperties": False}
    return schema


def _combines_objects(schema: Schema) -> bool:
    """Return whether closing one object could contradict another."""
    if {"anyOf", "oneOf", "allOf", "$ref"} & schema.keys() and {"properties", "required"} & schema.keys():
        return True
    parts = schema.get("allOf")
    return isinstance(parts, list) and sum(not isinstance(part, dict) or "pattern" not in part for part in parts) > 1


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}
