"""Makes a command's Typer flags from the options that its parameters declare.

A parameter is either one option, `Annotated[T, Option(...)]`, or a group of them: a dataclass or a pydantic model whose
fields are options or further groups. The command is handed a group as an instance. Every command also gets `--config`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel

from warmbatch.cli.flags import values
from warmbatch.cli.flags.config_file import apply_config, config_keys
from warmbatch.jobs.options import check_options
from warmbatch_worker.options import Option, Spelling, as_flag, as_key, declared_options, option_in, spelling

_REQUIRED = inspect.Parameter.empty


class Without:
    """Leaves some of a group's options out of one command: `Annotated[Group, Without("seed")]`."""

    def __init__(self, *names: str) -> None:
        self.names = names


@dataclasses.dataclass(frozen=True)
class Flag:
    """One option of a command."""

    field: str
    option: Option
    type: Any  # Without None and without constraints.
    default: Any
    panel: str | None

    @property
    def name(self) -> str:
        """Return Typer's name for it, from which its variable's name comes too."""
        return self.option.cli_name or self.field

    @property
    def spellings(self) -> tuple[str, ...]:
        """Return all of its flags. A switch that can be turned off is given as "--name/--no-name"."""
        if self.option.flags:
            return self.option.flags
        if self.type is bool and self.default is not False:
            return (f"{as_flag(self.name)}/{as_flag(self.name, False)}",)
        return (as_flag(self.name),)

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED

    @property
    def help(self) -> str:
        if self._text_type() == list[str] and not self.option.is_argument:
            return f"{self.option.help} Repeat it for more."
        return self.option.help

    def file_flag(self) -> "Flag":
        """Return the `--name-file` of an option that has one."""
        help = f"Read {as_flag(self.name)} from this file."
        option = Option(help, metavar="FILE", changes_answers=self.option.changes_answers)
        return Flag(f"{self.name}_file", option, type=str, default=None, panel=self.panel)

    def read(self, given: Mapping[str, Any]) -> Any:
        """Return the option's value, or None if it was not given."""
        value = given.get(self.name)
        if self.option.from_file == "also":
            return values.text_or_file(self.name, value, given.get(f"{self.name}_file"))
        if value is None:
            return None
        if self.option.from_file == "always":
            return values.read_file(self.field, value) if self.type is str else values.json_or_file(self.field, value)
        if get_origin(self.type) is dict:
            return values.name_value_pairs(self.field, value)
        return value

    def parameter(self) -> inspect.Parameter:
        """Return it as Typer reads it."""
        option = self.option
        if option.is_argument:
            info = typer.Argument(metavar=option.metavar, help=option.help)
        else:
            info = typer.Option(
                *self.spellings,
                help=self.help,
                metavar=option.metavar,
                callback=self._checked if option.check or option.one_per_line else None,
                envvar=option.variable if isinstance(option.variable, str) else None,
                allow_from_autoenv=option.variable is not False,
                rich_help_panel=self.panel,
            )
        text_type = self._text_type()
        annotation = Annotated[text_type | None if self.default is None else text_type, info]  # type: ignore[valid-type]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=self.default, annotation=annotation)

    def _text_type(self) -> Any:
        if self.option.from_file or self.option.as_text:
            return str
        if get_origin(self.type) is tuple and ... not in get_args(self.type):  # The flag takes one word for each.
            return GenericAlias(tuple, (str,) * len(get_args(self.type)))
        return list[str] if get_origin(self.type) in (list, tuple, dict) else self.type

    def _checked(self, context: typer.Context, parameter: typer.CallbackParam, value: Any) -> Any:
        if self.option.one_per_line and _source(context, self.name) == "ENVIRONMENT":
            value = [line for line in (parameter.resolve_envvar_value(context) or "").splitlines() if line]
        if self.option.check and value is not None:
            try:
                self.option.check(value)
            except ValueError as error:
                raise typer.BadParameter(str(error), param_hint=_as_given(context, {})(self.name, None)) from None
        return value


@dataclasses.dataclass(frozen=True)
class _Group:
    declaring: type
    members: dict[str, "Flag | _Group"]

    def read(self, given: Mapping[str, Any]) -> Any:
        fields = {}
        for name, member in self.members.items():
            if (value := member.read(given)) is not None:
                is_tuple = isinstance(member, Flag) and get_origin(member.type) is tuple
                fields[name] = tuple(value) if is_tuple else value
        if issubclass(self.declaring, BaseModel):
            return check_options(self.declaring, fields)  # type: ignore[type-var]
        return self.declaring(**fields)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Return a function that Typer can read, and that calls the command with its options checked."""
    members = _members_of_command(command)
    flags = list(_flags_in(members))
    cli_names = dict(_cli_names(members))

    @functools.wraps(command)
    def call(context: typer.Context, config: Path | None, **parsed: Any) -> None:
        given = {name: value for name, value in parsed.items() if _source(context, name) != "DEFAULT" and value != []}
        with spelling(_as_given(context, cli_names)):
            arguments = {}
            for name, member in members.items():
                value = member.read(given)
                arguments[name] = member.default if value is None and isinstance(member, Flag) else value
            command(**arguments)

    parameters = [_CONTEXT, *(flag.parameter() for flag in flags), _CONFIG]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def flags_of(command: Callable[..., None]) -> list[Flag]:
    """Return all the options that a command's parameters declare."""
    return list(_flags_in(_members_of_command(command)))


def _members_of_command(command: Callable[..., None]) -> dict[str, Flag | _Group]:
    members = {}
    for name, parameter in inspect.signature(command).parameters.items():
        member = _member(name, parameter.annotation, parameter.default, panel=None, left_out=())
        if member is None:
            raise TypeError(f"The parameter {name} of {command.__name__} declares no option.")
        members[name] = member
    return members


def _member(
    name: str, annotation: Any, default: Any, panel: str | None, left_out: Collection[str]
) -> Flag | _Group | None:
    """Return None for a field that is no option, such as one that the program sets."""
    bare = _bare(annotation)
    if option := option_in(annotation):
        is_empty = isinstance(default, list | tuple | dict) and not default
        return Flag(name, option, type=bare, default=None if is_empty else default, panel=option.panel or panel)
    if not isinstance(bare, type) or not (dataclasses.is_dataclass(bare) or issubclass(bare, BaseModel)):
        return None
    for marker in getattr(annotation, "__metadata__", ()):
        if isinstance(marker, Without):
            left_out = [*left_out, *marker.names]
    hints = get_type_hints(bare, include_extras=True)
    members = {}
    for field, field_default in _defaults(bare).items():
        member = _member(field, hints[field], field_default, _panel_of(bare, field) or panel, left_out)
        if member and field not in left_out:
            members[field] = member
    return _Group(bare, members) if members else None


def _flags_in(members: Mapping[str, Flag | _Group]) -> Iterator[Flag]:
    for member in members.values():
        if isinstance(member, Flag):
            yield member
            if member.option.from_file == "also":
                yield member.file_flag()
        else:
            yield from _flags_in(member.members)


def _cli_names(members: Mapping[str, Flag | _Group]) -> Iterator[tuple[str, str]]:
    """Yield each field that has another name on the command line, with that name, even if its flag is left out."""
    for member in members.values():
        if isinstance(member, _Group):
            options = declared_options(member.declaring)
            yield from ((field, option.cli_name) for field, option in options.items() if option.cli_name)
            yield from _cli_names(member.members)
        elif member.option.cli_name:
            yield member.field, member.option.cli_name


def _defaults(declaring: Any) -> dict[str, Any]:
    if issubclass(declaring, BaseModel):
        return {
            name: _REQUIRED if field.is_required() else field.get_default(call_default_factory=True)
            for name, field in declaring.model_fields.items()
        }
    defaults = {}
    for field in dataclasses.fields(declaring):
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        else:
            defaults[field.name] = _REQUIRED if field.default is dataclasses.MISSING else field.default
    return defaults


def _panel_of(declaring: type, field: str) -> str | None:
    owner = next(base for base in declaring.__mro__ if field in inspect.get_annotations(base))
    return vars(owner).get("help_panel")


def _bare(annotation: Any) -> Any:
    """Return a type without its metadata. Of a union, return the first member that is not None."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return _bare(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def _source(context: typer.Context, name: str) -> str:
    source = context.get_parameter_source(name)
    return source.name if source else "DEFAULT"


def _as_given(context: typer.Context, cli_names: Mapping[str, str]) -> Spelling:
    """Return the spelling that names an option by the variable or the key of --config that set it, else by its flag."""
    parameters = {parameter.name: parameter for parameter in context.command.params}

    def spell(field: str, value: object) -> str:
        name = cli_names.get(field, field)
        if name not in parameters:
            return as_flag(name, value)
        parameter = parameters[name]
        if _source(context, f"{name}_file") != "DEFAULT" and _source(context, name) == "DEFAULT":
            return spell(f"{name}_file", None)
        if _source(context, name) == "DEFAULT_MAP":
            return f"{as_key(config_keys(context)[name], value)} in --config"
        if _source(context, name) == "ENVIRONMENT":
            variable = values.variable_in_use(parameter.envvar, name)
            return variable if value is None else f"{variable}={value}"
        flag = next((flag for flag in parameter.opts if flag.startswith("--")), None)
        return as_flag(flag.removeprefix("--"), value) if flag else parameter.metavar or name

    return spell


def _configured(context: typer.Context, path: Path | None) -> Path | None:
    apply_config(context, path)
    return path  # It stays the option's value, so that no output is written over the file.


_CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
_CONFIG = inspect.Parameter(
    "config",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        Path | None,
        typer.Option(callback=_configured, is_eager=True, metavar="FILE", help="A YAML or TOML file of these flags."),
    ],
)
