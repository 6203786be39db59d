"""Gives a method the keywords of an options model, so that editors, mypy and `inspect.signature` see them."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, get_type_hints

from pydantic import BaseModel

Keywords = ParamSpec("Keywords")
Owner = TypeVar("Owner")
Input = TypeVar("Input", contravariant=True)
Returned = TypeVar("Returned", covariant=True)


class MethodWithInput(Protocol[Input, Keywords, Returned]):
    """A bound method. Unlike `Concatenate`, it lets a caller pass the input by name."""

    def __call__(self, input: Input, *args: Keywords.args, **kwargs: Keywords.kwargs) -> Returned: ...


def keywords_of(
    model: Callable[Keywords, BaseModel],
) -> Callable[[Callable[[Owner], Returned]], Callable[Concatenate[Owner, Keywords], Returned]]:
    """Decorate a method whose `**keywords` are the fields of the model."""
    return lambda method: _with_signature(method, model)


def input_and_keywords_of(
    model: Callable[Keywords, BaseModel],
) -> Callable[[Callable[[Any, Input], Returned]], MethodWithInput[Input, Keywords, Returned]]:
    """Decorate a method that takes `input` before such keywords."""
    return lambda method: _with_signature(method, model)


def name_and_keywords_of(
    options: Callable[Keywords, object],
) -> Callable[[Callable[[Owner, Input], None]], Callable[Concatenate[Owner, Input, Keywords], None]]:
    """Decorate a constructor that takes a name before such keywords."""
    return lambda method: _with_signature(method, options)


def _with_signature(method: Any, model: Any) -> Any:
    types = get_type_hints(model)  # Without the constraints, which would bury the types.
    signature = inspect.signature(method)
    parameters = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    for name, default in _defaults_of(model).items():
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=types[name])
        )
    method.__signature__ = signature.replace(parameters=parameters)
    return method


def _defaults_of(model: Any) -> dict[str, Any]:
    if is_dataclass(model):
        return {field.name: field.default for field in fields(model)}
    return {name: field.get_default(call_default_factory=True) for name, field in model.model_fields.items()}
