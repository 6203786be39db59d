"""The Python values that a cell can be: JSON's, and also decimals, infinities and maps whose keys are not text."""

import json
import math
from decimal import Decimal
from typing import Any

# JSON has no such values, so a stored row holds them under keys that no real field has.
_DECIMAL, _FLOAT, _MAP = "\0decimal", "\0float", "\0map"


class Unreadable(str):
    """A value that no prompt can hold. The text is what outputs in CSV and JSONL show of it."""

    reason: str

    def __new__(cls, text: str, reason: str) -> "Unreadable":
        value = super().__new__(cls, text)
        value.reason = reason
        return value


def why_unreadable(value: Any) -> str | None:
    """Return the reason of the first part of the value that is unreadable, if there is one."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return next(filter(None, map(why_unreadable, value)), None)
    return value.reason if isinstance(value, Unreadable) else None


def has_infinity(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isinf(value)


def is_empty(cell: Any) -> bool:
    return isinstance(cell, str) and (not cell or cell.isspace())


def with_empty_as_null(cells: dict[str, Any], read: list[str]) -> dict[str, Any]:
    """Make the cells that are `read` null if all are empty, so that no prompt says nothing of its row.

    It is for CSV, which writes a null as an empty cell.
    """
    if all(cells[name] is None or is_empty(cells[name]) for name in read):
        return cells | dict.fromkeys(read)
    return cells


def decimal_text(number: Decimal) -> str:
    """Return the digits that Python prints, but never an exponent: `0E-18` is `0`."""
    text = Decimal.__str__(number)
    if "E" not in text:
        return text
    text = Decimal.__format__(number, "f")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def json_value(value: Any) -> Any:
    """Return the value in JSON's types. Decimals and infinities become text, so that nothing of them is lost."""
    if isinstance(value, dict):
        return {key_text(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_value(item) for item in value]
    if isinstance(value, Decimal):
        return decimal_text(value)
    if isinstance(value, float) and math.isinf(value):
        return json.dumps(value)
    return str(value) if isinstance(value, Unreadable) else value


def key_text(key: Any) -> str:
    """Return a map's key as the name of a JSON field."""
    key = json_value(key)
    return key if isinstance(key, str) else json.dumps(key)


def to_stored(value: Any) -> Any:
    """Return the value in JSON's types, in a form from which `from_stored` gets it back exactly."""
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("\0") for key in value):
            return {key: to_stored(item) for key, item in value.items()}
        return {_MAP: [[to_stored(key), to_stored(item)] for key, item in value.items()]}
    if isinstance(value, list):
        return [to_stored(item) for item in value]
    if isinstance(value, Decimal):
        return {_DECIMAL: str(value)}
    return {_FLOAT: str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def from_stored(value: Any) -> Any:
    if isinstance(value, list):
        return [from_stored(item) for item in value]
    if not isinstance(value, dict):
        return value
    if _DECIMAL in value:
        return Decimal(value[_DECIMAL])
    if _FLOAT in value:
        return float(value[_FLOAT])
    if _MAP in value:
        return dict(from_stored(value[_MAP]))
    return {key: from_stored(item) for key, item in value.items()}
