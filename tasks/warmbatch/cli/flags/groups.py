"""Lets several commands share a group of flags."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Command = Callable[..., None]


def spreading(name: str, group: type) -> Callable[[Command], Command]:
    """Typer sees each field of that dataclass in place of the command's parameter of that name."""
    spread = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(group).parameters.values()]

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters.values()
        parameters = [each for parameter in own for each in (spread if parameter.name == name else [parameter])]

        @functools.wraps(command)
        def call(**values: Any) -> None:
            given = group(**{parameter.name: values.pop(parameter.name) for parameter in spread})
            command(**{name: given}, **values)

        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate
