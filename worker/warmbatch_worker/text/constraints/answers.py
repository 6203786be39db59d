"""Checks a finished answer against those keywords of its schema that a grammar cannot hold it to."""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import llguidance
import msgspec
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from referencing import Registry

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.text.constraints.narrowing import huge_bounds, narrowed
from warmbatch_worker.text.constraints.schemas import subschemas

# A grammar cannot compare two items or two keys, or count the branches that a value matches.
_CHECKED = {"oneOf", "uniqueItems", "minProperties"}


class _Written(float):
    """A number that keeps the digits with which the model wrote it."""

    def __init__(self, text: str) -> None:
        self.text = msgspec.Raw(text.encode())


def checked_answer(text: str, schema: str, field: str) -> str:
    """Return the answer, with no repeated item where the schema wants a set. Raises `BadRequest` if it is invalid."""
    try:
        if (validator := _validator(schema)) is None:
            return text
        value = json.loads(text, parse_float=_Written)
        errors = list(validator.iter_errors(value))
        while _removed_repeats(errors):
            errors = list(validator.iter_errors(value))
            text = msgspec.json.format(
                msgspec.json.encode(value, enc_hook=lambda number: number.text), indent=0
            ).decode()
    except Exception:  # jsonschema can fail in any way on a part of a schema that the grammar had no use for.
        raise BadRequest("The answer could not be checked against its schema; simplify that.", field) from None
    if errors:
        message = (
            f"The answer breaks the schema's `{errors[0].validator}` at {errors[0].json_path[:100]}, which can be "
            "checked only afterwards; try another seed, or loosen that part."
        )
        raise BadRequest(message, field, "invalid_answer")
    return text


@lru_cache(128)
def _validator(text: str) -> Any:
    """Return None for a schema that its grammar enforces in full."""
    schema = json.loads(text)
    parts = list(subschemas(schema))
    # Where other keys are allowed, llguidance takes a listed key that is spelled with an escape for one of those.
    has_open_keys = any(
        (part.get("properties") or part.get("patternProperties")) and part.get("additionalProperties") is not False
        for part in subschemas(narrowed(schema))
    )
    if not has_open_keys and not any(_CHECKED & part.keys() or huge_bounds(part) for part in parts):
        return None
    for part in parts:
        part.pop("$schema", None)  # It would choose another validator.
        if isinstance(part.get("multipleOf"), float):  # The grammar counts in decimals, and Python would not.
            del part["multipleOf"]
        for keyword in ("exclusiveMinimum", "exclusiveMaximum"):
            if isinstance(part.get(keyword), bool):  # Draft 4's form, which the grammar enforces.
                del part[keyword]
    draft = Draft7Validator if any(isinstance(part.get("items"), list) for part in parts) else Draft202012Validator
    return validators.extend(draft, {"pattern": _pattern})(schema, registry=Registry())


def _removed_repeats(errors: list[ValidationError]) -> bool:
    """Remove the repeated items of each array that must be a set, and return whether there were any."""
    removed = False
    for error in errors:
        if error.validator == "uniqueItems":
            items = error.instance
            distinct: dict[str, Any] = {}
            for item in items:
                distinct.setdefault(json.dumps(json.loads(json.dumps(item), parse_float=_number), sort_keys=True), item)
            removed |= len(distinct) < len(items)
            items[:] = distinct.values()
        else:  # Only a branch that nothing else is wrong with can be the one that was meant.
            branches: dict[Any, list[ValidationError]] = {}
            for inner in error.context or []:
                branches.setdefault(inner.relative_schema_path[0], []).append(inner)
            fitting = (own for own in branches.values() if all(e.validator == "uniqueItems" or e.context for e in own))
            removed |= any(map(_removed_repeats, fitting))
    return removed


def _number(text: str) -> int | float:
    """Parse a float so that 1.0 and 1 are the same item, as JSON Schema has it."""
    return int(value) if (value := float(text)).is_integer() else value


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Match as the grammar did. Python's `re` has another syntax, and can take exponential time."""
    if isinstance(value, str):
        matcher = _matcher(pattern).deep_copy()
        spelled = list(json.dumps(value, ensure_ascii=False).encode())
        if matcher.try_consume_tokens(spelled) < len(spelled):
            yield ValidationError("The string does not match its pattern.")


@lru_cache(256)
def _matcher(pattern: str) -> llguidance.LLMatcher:
    grammar = llguidance.grammar_from("json", json.dumps(narrowed({"type": "string", "pattern": pattern})))
    return llguidance.LLMatcher(_bytes_as_tokens(), grammar, log_level=0)


@cache
def _bytes_as_tokens() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
