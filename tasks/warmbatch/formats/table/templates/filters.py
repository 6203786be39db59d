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

from warmbatch.formats.table.templates.operators import number_in, text_for_number
from warmbatch.formats.table.templates.values import NotANumber, as_data, as_json

Filter = Callable[..., Any]

_TAKE_MISSING = {"d", "default", "float", "int"}
_TAKE_LISTS = {"join", "map", "max", "min", "reject", "rejectattr", "select", "selectattr", "sort", "sum", "unique"}
_TAKE_TEXT_OR_LISTS = {"count", "first", "last", "length", "reverse"}
_SAVED_LIST = re.compile(r"""\[(['"{].*['"}]|[-+\d.,\s]*)\]""", re.DOTALL)
_ORDER = {"max", "min", "sort"}
_NO_DEFAULT = object()


def items_of(value: Any) -> Any:
    """Return what a loop or a filter is to go through. A text would give its characters."""
    if isinstance(value, str) and value:
        raise _text_for_list(value)
    return value


def check_is_no_saved_list(value: Any) -> None:
    """A text has a length and a first character too, but they are not what is meant of `['red', 'blue']`."""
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
    return _instead_of(value, default, field)


def _to_float(value: Any, default: Any = _NO_DEFAULT, *, field: str | None = None) -> Any:
    with suppress(TypeError, OverflowError):
        return float(_number_of(value))
    return _instead_of(value, default, field)


def _number_of(value: Any) -> Any:
    """Return None for what is no number."""
    if isinstance(value, str):
        return number_in(value)
    return value if isinstance(value, int | float | Decimal) else None


def _instead_of(value: Any, default: Any, field: str | None) -> Any:
    """Jinja's own `int` and `float` give 0."""
    if default is not _NO_DEFAULT:
        return default
    return value if isinstance(value, Undefined) else NotANumber(value, field)


@pass_environment
def _attribute(environment: Environment, value: Any, name: str) -> Any:
    return environment.getattr(value, name)


def _check_order(items: Any) -> None:
    """As text, 10 comes before 9."""
    are_numbers = isinstance(items, list) and all(isinstance(x, str) and number_in(x) is not None for x in items)
    if are_numbers and sorted(items) != sorted(items, key=Decimal):
        raise text_for_number(items[0])


def _guarded(name: str, function: Filter) -> Filter:
    place = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes some filters its own state first.

    @wraps(function)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        value = arguments[place]
        if isinstance(value, StrictUndefined) and name not in _TAKE_MISSING:
            value._fail_with_undefined_error()
        value = as_data(value)
        if name in _TAKE_LISTS:
            value = items_of(value)
        if name in _TAKE_TEXT_OR_LISTS:
            check_is_no_saved_list(value)
        if name in ("abs", "round") and isinstance(value, str):
            raise text_for_number(value)
        if name in _ORDER:
            _check_order(value)
        return as_data(function(*arguments[:place], value, *arguments[place + 1 :], **keywords))

    return guarded


_OWN: dict[str, Filter] = {
    "attr": _attribute,
    "float": _to_float,
    "int": _to_int,
    "pprint": lambda value: as_json(value, indent=2),
    "tojson": as_json,  # Jinja's own is for HTML, and sorts keys.
}
# Without `random`, the same row always gives the same prompt.
FILTERS = {name: _guarded(name, function) for name, function in (JINJA_FILTERS | _OWN).items() if name != "random"}
