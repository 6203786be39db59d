"""How an option is declared, and how a message names one.

An option is a field of a dataclass or a pydantic model that carries an `Option`:

    max_num_seqs: Annotated[int, Option("The most answers generated at once.", metavar="N", check=positive)] = 256

The flags, the client's keywords, the keys of files and the reference in the docs all come from that one line.
"""

import json
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_origin, get_type_hints

from warmbatch_worker.errors import Refused


@dataclass(frozen=True)
class Option:
    """What users are told about an option, and how the command line takes it."""

    help: str
    _: KW_ONLY
    changes_answers: bool = False
    # It raises a ValueError that says what to give instead. A pydantic model uses its own constraints.
    check: Callable[[Any], object] | None = None

    metavar: str | None = None
    # The heading in --help. By default it is the `help_panel` of the class that declares the option.
    panel: str | None = None
    # The name on the command line, where that is not the field's: each `--label` adds one of `labels`.
    cli_name: str | None = None
    # All of its flags, where `--name` is not the only one: ("-o", "--output").
    flags: tuple[str, ...] = ()
    is_argument: bool = False
    # An environment variable that is read before WARMBATCH_NAME, or False if no variable may set the option.
    variable: str | bool = True
    # In a variable, the values of a list are on a line each, because they may hold spaces.
    one_per_line: bool = False
    # The command line passes its text on, for the field's own validator: 15m becomes 900.0 there.
    as_text: bool = False
    # With "always", the flag names a file that holds the value. With "also", `--name-file` does.
    from_file: Literal["always", "also"] | None = None


@cache
def declared_options(declaring: type) -> dict[str, Option]:
    """Return the options that a class declares or inherits, by the names of their fields."""
    hints = get_type_hints(declaring, include_extras=True)
    return {name: option for name, hint in hints.items() if (option := option_in(hint))}


def option_in(annotation: Any) -> Option | None:
    """Return the `Option` of an annotation. Of several, the outermost counts."""
    if get_origin(annotation) is not Annotated:
        return None
    return next((each for each in reversed(annotation.__metadata__) if isinstance(each, Option)), None)


def positive(value: int) -> None:
    if not 0 < value < 2**63:
        raise ValueError("give a whole number from 1 up")


def above_zero(value: float) -> None:
    if not 0 < value < math.inf:
        raise ValueError("give a finite number above 0")


def fraction(value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError("give a fraction from 0 to 1, such as 0.9 for 90%")


def finite(value: float) -> None:
    if not math.isfinite(value):
        raise ValueError("give a finite number")


def port_number(value: int) -> None:
    if not 1 <= value <= 65535:
        raise ValueError("give a port from 1 to 65535")


class BadOption(Refused):
    """An option was refused. `option` is its field's name, by which a file can report the line."""

    def __init__(self, message: str, option: str) -> None:
        super().__init__(message)
        self.option = option


# It writes an option's name, together with a value unless that is None.
Spelling = Callable[[str, object], str]


def as_flag(name: str, value: object = None) -> str:
    """Spell an option as the command line does: --max-tokens, --no-thinking, --dtype float32."""
    flag = name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {value}"


def as_keyword(name: str, value: object = None) -> str:
    """Spell an option as Python does: `max_tokens`, `thinking=False`."""
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


def as_key(name: str, value: object = None) -> str:
    """Spell an option as YAML and JSON do: `max_tokens`, `thinking: false`."""
    if value is None:
        return f"`{name}`"
    return f"`{name}: {value if isinstance(value, str) else json.dumps(value)}`"


_spelling: ContextVar[Spelling | None] = ContextVar("spelling", default=None)


@contextmanager
def spelling(spell: Spelling, *, only: Collection[str] | None = None) -> Iterator[None]:
    """Have the messages that are made in the block spell options in this way.

    With `only`, other options keep their spelling: a recipe has the key `max_tokens`, but `--store` stays a flag.
    """
    outer = _spelling.get() or as_flag

    def spell_some(name: str, value: object) -> str:
        return spell(name, value) if only is None or name in only else outer(name, value)

    token = _spelling.set(spell if only is None else spell_some)
    try:
        yield
    finally:
        _spelling.reset(token)


@contextmanager
def default_spelling(spell: Spelling) -> Iterator[None]:
    """Like `spelling`, unless a caller has chosen one. A command that calls the client still speaks of flags."""
    with spelling(_spelling.get() or spell):
        yield


# The name of a spelling, by which one process tells another how its user writes options.
Style = Literal["flag", "keyword", "key"]


def current_style() -> Style:
    if _spelling.get() is as_key:
        return "key"
    return "keyword" if _spelling.get() is as_keyword else "flag"


def spelling_of(style: Style, declaring: type) -> Spelling:
    """Return the spelling of that style for the options of a class."""

    def as_declared_flag(name: str, value: object) -> str:
        option = declared_options(declaring).get(name)
        return as_flag((option and option.cli_name) or name, value)

    spellings: dict[Style, Spelling] = {"flag": as_declared_flag, "keyword": as_keyword, "key": as_key}
    return spellings[style]


def option_name(name: str, value: object = None) -> str:
    """Return an option's name as the caller writes it, or as a flag if no spelling has been chosen.

    Of the value, only False shows, since a switch that is off has a name of its own.
    """
    return (_spelling.get() or as_flag)(name, False if value is False else None)


def option_set_to(name: str, value: object) -> str:
    """Return an option with a value, as the caller would write it: --dtype float32, or `dtype='float32'`."""
    return (_spelling.get() or as_flag)(name, value)


def flag_name(name: str, value: object = None) -> str:
    """Return what `option_name` does on the command line, whoever calls. It is for what is stored or compared."""
    return as_flag(name, False if value is False else None)
