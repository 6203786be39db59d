"""Limits what a template may do for one row. It counts steps and characters, so a row fails alike on every machine."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2.exceptions import SecurityError

from warmbatch.formats.text_files import MAX_LINE_CHARACTERS

_BUDGET = 8 * MAX_LINE_CHARACTERS  # In characters. The longest cell can so pass through several filters.
_STEP = 256  # What a turn of a loop or a call costs. So there can be about a million.
_ITEM = 8
_UNPRINTED_SHARE = 4  # A text that is not printed is soon freed, and costs a quarter.

_left: ContextVar[list[int]] = ContextVar("template budget")


@contextmanager
def budget_for_a_row() -> Iterator[None]:
    token = _left.set([_BUDGET])
    try:
        yield
    finally:
        _left.reset(token)


def spend(cost: int) -> None:
    left = _left.get(None)
    if left is not None:
        left[0] -= cost
        if left[0] < 0:
            raise SecurityError("it does too much work for one row; check what its loops go through")


def counted(value: Any) -> Any:
    """Return a value that the template has made, and pay for it."""
    if isinstance(value, str):
        spend(_STEP + len(value) // _UNPRINTED_SHARE)
    else:
        spend(_STEP + (_ITEM * len(value) if isinstance(value, list | tuple | dict) else 0))
    return value


def spend_on_loop(items: Any, own_characters: int) -> None:
    """Pay for each turn, and for the template's own text in it."""
    if isinstance(items, list | tuple | dict):
        spend(len(items) * (_STEP + own_characters))


def spend_in_advance(name: str, subject: Any, arguments: tuple[Any, ...]) -> None:
    """Pay first for the filters and methods whose result can be far larger than what they are given."""
    texts = [each for each in arguments if isinstance(each, str)]
    if name == "replace" and isinstance(subject, str) and len(texts) > 1:
        spend(subject.count(texts[0]) * len(texts[1]))
    elif name == "join" and arguments:
        separator, items = (subject, arguments[0]) if isinstance(subject, str) else (arguments[0], subject)
        if isinstance(separator, str) and isinstance(items, Sized):
            spend(len(separator) * len(items))
    elif name in ("center", "ljust", "rjust", "zfill", "indent", "batch", "slice"):
        spend(sum(abs(each) for each in arguments if isinstance(each, int)))
