"""Arithmetic and comparisons in a template.

Every cell of a CSV is text, so `price * 2` would repeat its digits, and `price == 5` would never hold. Where text
stands for a number and that makes a difference, the row fails instead.
"""

import operator
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from jinja2.exceptions import SecurityError, TemplateRuntimeError

from warmbatch.formats.table.templates.values import as_data

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}

_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?\s*")
_TRUTHS = {"true": 1, "false": 0}
_MAX_PRODUCT = 1_000_000
_MAX_EXPONENT = 100


def number_in(text: str) -> Decimal | None:
    """Return the number that the text spells in the one way that all countries read alike."""
    return Decimal(text) if len(text) <= 1000 and _NUMBER.fullmatch(text) else None


def text_for_number(text: str) -> TemplateRuntimeError:
    """Return the error for a text that was used where a number belongs."""
    return TemplateRuntimeError(f"{text[:40]!r} is text; add `| int` or `| float` to use it as a number")


def calculate(sign: str, left: Any, right: Any) -> Any:
    texts = [each for each in (left, right) if isinstance(each, str)]
    if sign == "+" and len(texts) == 2 and all(number_in(text) is not None for text in texts):
        raise TemplateRuntimeError(f"{text_for_number(left)}, or join texts with ~")
    if sign in ("*", "-", "/", "//", "**") and (digits := [text for text in texts if re.search(r"\d", text)]):
        raise text_for_number(digits[0])
    if sign == "*" and any(isinstance(each, str | list | tuple) for each in (left, right)):
        if _size(left) * _size(right) > _MAX_PRODUCT:
            raise SecurityError("the result of * would be too large")
    elif sign == "**" and _size(right) > _MAX_EXPONENT:
        raise SecurityError("the result of ** would be too large")
    return as_data(ARITHMETIC[sign](*_in_one_type(left, right)))


def comparison(holds: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Return the comparison as a Jinja test."""

    def compare(left: Any, right: Any) -> bool:
        texts = [each for each in (left, right) if isinstance(each, str)]
        numbers = _as_number(left), _as_number(right)
        if not texts or None in numbers:
            return holds(*_in_one_type(left, right))
        if holds in (operator.eq, operator.ne):
            if len(texts) == 1 and numbers[0] == numbers[1]:
                if number_in(texts[0]) is None:
                    raise _text_for_truth(texts[0])
                raise text_for_number(texts[0])
        elif len(texts) == 1 or holds(left, right) != holds(*numbers):
            raise text_for_number(texts[0])
        return holds(left, right)

    return compare


_equals = comparison(operator.eq)


def condition(value: Any) -> Any:
    """Return the value that an `if` is to test. As text, `False` and `0` would count as true."""
    if isinstance(value, str) and _as_number(value.strip()) == 0:
        raise TemplateRuntimeError(
            f"{value!r} is text, which would count as true; compare it, as in `flag == 'True'`, `count | int > 0` or "
            "`note != ''`"
        )
    return value


def is_in(value: Any, container: Any) -> bool:
    if isinstance(container, list | tuple | dict):
        return any(_equals(value, each) for each in container)
    return value in container


TESTS: dict[str, Callable[..., bool]] = {
    name: test
    for names, test in (
        (("eq", "==", "equalto"), _equals),
        (("ne", "!="), comparison(operator.ne)),
        (("lt", "<", "lessthan"), comparison(operator.lt)),
        (("le", "<="), comparison(operator.le)),
        (("gt", ">", "greaterthan"), comparison(operator.gt)),
        (("ge", ">="), comparison(operator.ge)),
        (("in",), is_in),
    )
    for name in names
}


def _text_for_truth(text: str) -> TemplateRuntimeError:
    return TemplateRuntimeError(f"{text!r} is text; compare it with {text!r} in quotes")


def _as_number(value: Any) -> Decimal | int | None:
    if isinstance(value, str):
        return _TRUTHS[value.lower()] if len(value) <= 5 and value.lower() in _TRUTHS else number_in(value)
    if isinstance(value, float):
        return Decimal(repr(value))
    return value if isinstance(value, int | Decimal) else None


def _in_one_type(left: Any, right: Any) -> tuple[Any, Any]:
    """Return both in one type. Beside a decimal, the float 9.99 means exactly those digits."""
    if isinstance(left, Decimal) and isinstance(right, float):
        return left, Decimal(repr(right))
    if isinstance(left, float) and isinstance(right, Decimal):
        return Decimal(repr(left)), right
    return left, right


def _size(value: Any) -> Any:
    return abs(value) if isinstance(value, int | float | Decimal) else len(value)
