"""The values within a template: text, numbers, lists and objects that print as JSON, and what is missing."""

import json
from collections.abc import Iterator, MappingView
from decimal import Decimal
from functools import partial
from typing import Any

from jinja2 import StrictUndefined, Undefined
from jinja2.exceptions import TemplateRuntimeError, UndefinedError
from jinja2.runtime import LoopContext
from jinja2.utils import missing

from warmbatch.formats.table.values.python_values import decimal_text, key_text


class FieldError(UndefinedError):
    """A template used a value that it cannot have. `field` is the value's name, if that is known."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotANumberError(FieldError):
    """A template used text that is no number as a number."""


class Missing(StrictUndefined):
    """A null, or an absent field. A template may ask whether it is there, and give it a default."""

    def __init__(
        self, hint: str | None = None, obj: Any = missing, name: Any = None, exc: Any = UndefinedError
    ) -> None:
        """The parameters are Jinja's, which makes these values too."""
        if exc is UndefinedError and name is not None:
            exc = partial(FieldError, field=str(name))
        super().__init__(hint, obj, name, exc)

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, Undefined)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    __hash__ = Undefined.__hash__  # type: ignore[assignment]
    __repr__ = Undefined._fail_with_undefined_error

    @property
    def _undefined_message(self) -> str:
        if self._undefined_name is None:
            return str(self._undefined_hint or "A part of it has no value").rstrip(".")
        return f"`{self._undefined_name}` has no value"


class Method(Missing):
    """A method, such as `text.title`. A template may call it, and for any other use it is a field that is absent."""

    def __init__(self, function: Any, name: str) -> None:
        super().__init__(name=name)
        self.function = function


class NotANumber(StrictUndefined):
    """The result of `int` or `float` on other text. A template may give it a default, and do nothing else with it."""

    def __init__(self, value: Any, field: str | None) -> None:
        subject = f"`{field}`" if field else "A value"
        error: Any = partial(NotANumberError, field=field)
        super().__init__(f"{subject} is {as_json(value)[:40]}, which is not a number", exc=error)

    __repr__ = Undefined._fail_with_undefined_error


class _PrintsAsJson:
    def __repr__(self) -> str:
        return as_json(self)


class _List(_PrintsAsJson, list[Any]):
    pass


class _Object(_PrintsAsJson, dict[Any, Any]):
    pass


class _Tuple(_PrintsAsJson, tuple[Any, ...]):
    pass


class Group(_Tuple):
    """One item of what `groupby` gives, with Jinja's names for its two parts."""

    grouper = property(lambda self: self[0])
    list = property(lambda self: self[1])


class _Decimal(Decimal):
    def __repr__(self) -> str:
        return decimal_text(self)

    __str__ = __repr__

    def __format__(self, spec: str, *_: Any) -> str:
        return super().__format__(spec) if spec else decimal_text(self)


_ALREADY_DATA = (_List, _Object, _Tuple, _Decimal, Undefined)


def as_data(value: Any, name: str | None = None) -> Any:
    """Return a cell, or what an operation gave, as one of the values that a template may hold."""
    if type(value) in (str, int, bool) or isinstance(value, _ALREADY_DATA):
        return value
    if value is None or (isinstance(value, float) and value != value):  # Data frames write NaN for a gap.
        return Missing(name=name)
    if isinstance(value, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # Jinja's Markup would escape the text that is joined to it.
    if isinstance(value, Decimal):
        return _Decimal(value)
    if isinstance(value, dict):
        return _Object({key: as_data(item, str(key)) for key, item in value.items()})
    if isinstance(value, tuple):
        return (Group if hasattr(value, "grouper") else _Tuple)(as_data(item, name) for item in value)
    if isinstance(value, list | Iterator | MappingView) and not isinstance(value, LoopContext):
        items: Any = value
        return _List(as_data(item, name and f"{name}[{index}]") for index, item in enumerate(items))
    raise TemplateRuntimeError("it uses something that is not text, a number, a list or an object")


def as_json(value: Any, indent: int | None = None) -> str:
    """Return the value as JSON. Within a list or an object, what is missing is null."""
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    return json.dumps(_for_json(as_data(value)), ensure_ascii=False, indent=indent)


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key_text(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    if isinstance(value, Missing):
        return None
    return str(value) if isinstance(value, Decimal | Undefined) else value
