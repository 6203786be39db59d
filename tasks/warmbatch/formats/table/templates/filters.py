"""Jinja's filters, changed so that none makes up a value or hides one that is missing."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import wraps
from typing import Any

from jinja2 import Environment, StrictUndefined, Undefined, pass_environment
from jinja2.exceptions import TemplateRuntimeError
from jinja2.filters import FILTERS as JINJA_FILTERS

from warmbatch.formats.table.templates.budget import counted, spend_in_advance
from warmbatch.formats.table.templates.operators import number_in, text_for_number
from warmbatch.formats.table.templates.patterns import PATTERN_FILTERS
from warmbatch.formats.table.templates.values import NotANumber, as_data, as_json

Filter = Callable[..., Any]

_TAKE_MISSING = {"d", "default", "float", "int"}
_TAKE_LISTS = {"join", "map", "max", "min", "reject", "rejectattr", "select", "selectattr", "sort", "sum", "unique"}
_TAKE_TEXT_OR_LISTS = {"count", "first", "last", "length", "reverse"}
_SAVED_LIST = re.compile(r"""\[(['"{].*['"}]|[-+\d.,\s]*)\]""", re.DOTALL)
_ORDER_ITEMS = {"max", "min", "sort"}
_NO_DEFAULT = object()


def items_of(value: Any) -> Any:
    """Return what a loop or a filter is to go through. A text would give its characters."""
    if isinstance(value, str) and value:
        raise _text_for_list(value)
    return value


def check_is_no_saved_list(value: Any) -> None:
    """Refuse a list that was saved as text. The length of the text `['red', 'blue']` is not what a user means."""
    if isinstance(value, str) and value.endswith("]") and _SAVED_LIST.fullmatch(value):
        raise _text_for_list(value)


def _text_for_list(text: str) -> TemplateRuntimeError:
    return TemplateRuntimeError(
        f"{text[:40]!r} is text, not a list; split it as in `tags.split(';')`, write `| list` for its characters, or "
        "save the table as JSONL or Parquet"
    )


def _to_int(value: Any, default: Any = _NO_DEFAULT, base: int = 10, *, field: str | None = None) -> Any:
    with suppress(TypeError, ValueError, OverflowError):
        return int(value, base) if isinstance(value, str) and base != 10 else int(_number_of(value))
    return _default_for(value, default, field)


def _to_float(value: Any, default: Any = _NO_DEFAULT, *, field: str | None = None) -> Any:
    with suppress(TypeError, OverflowError):
        return float(_number_of(value))
    return _default_for(value, default, field)


def _number_of(value: Any) -> Any:
    """Return the number that the value is or spells, or else None."""
    if isinstance(value, str):
        return number_in(value)
    return value if isinstance(value, int | float | Decimal) else None


def _default_for(value: Any, default: Any, field: str | None) -> Any:
    """Return the result for a value that is no number. Jinja's own `int` and `float` would give 0."""
    if default is not _NO_DEFAULT:
        return default
    return value if isinstance(value, Undefined) else NotANumber(value, field)


@pass_environment
def _attribute(environment: Environment, value: Any, name: str) -> Any:
    return environment.getattr(value, name)


def _check_order(items: Any) -> None:
    """Refuse to order numbers that are text if that changes their order, as when 10 comes before 9."""
    are_numbers = isinstance(items, list) and all(
        isinstance(item, str) and number_in(item) is not None for item in items
    )
    if are_numbers and sorted(items) != sorted(items, key=Decimal):
        raise text_for_number(items[0])


def _guarded(name: str, function: Filter) -> Filter:
    """Return the filter with the checks that its name calls for."""
    position = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters its own state first.

    @wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        value = arguments[position]
        if isinstance(value, StrictUndefined) and name not in _TAKE_MISSING:
            value._fail_with_undefined_error()
        value = as_data(value)
        if name in _TAKE_LISTS:
            value = items_of(value)
        if name in _TAKE_TEXT_OR_LISTS:
            check_is_no_saved_list(value)
        if name in ("abs", "round") and isinstance(value, str):
            raise text_for_number(value)
        if name in _ORDER_ITEMS:
            _check_order(value)
        others = arguments[position + 1 :]
        spend_in_advance(name, value, (*others, *keywords.values()))
        return counted(as_data(function(*arguments[:position], value, *others, **keywords)))

    return guarded


_REPLACEMENTS: dict[str, Filter] = {
    **PATTERN_FILTERS,
    "attr": _attribute,
    "float": _to_float,
    "int": _to_int,
    "pprint": lambda value: as_json(value, indent=2),
    "tojson": as_json,  # Jinja's own is for HTML, and sorts keys.
}
# Without `random`, the same row always gives the same prompt.
FILTERS = {
    name: _guarded(name, function) for name, function in (JINJA_FILTERS | _REPLACEMENTS).items() if name != "random"
}
