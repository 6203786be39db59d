"""`--config`: a file of flags, which the command line and `WARMBATCH_*` variables both override.

The file may hold passwords, so no message quotes a value from it.
"""

import datetime
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import typer

from warmbatch.formats.text_files import read_text
from warmbatch.storage.files.local import LocalFile
from warmbatch.validation.suggestions import did_you_mean
from warmbatch.validation.yaml_file import ConfigError, YamlFile, at
from warmbatch_worker.errors import Refused


def apply_config(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    try:
        text = read_text(LocalFile(path))
    except Refused as error:
        raise Refused(f"--config: {error}") from None
    if path.suffix.lower() != ".toml":
        file = YamlFile(str(path), text, as_written=True, has_secrets=True)
        with file.with_lines():
            context.default_map = _defaults(context, file.value)
        return
    try:
        context.default_map = _defaults(context, _parse_toml(text))
    except ConfigError as error:
        raise Refused(f"{path}: {error}") from None


def config_keys(context: typer.Context) -> dict[str, str]:
    """Return the keys that the file has set as it spells them, by the names of their parameters."""
    keys: dict[str, str] = context.meta.setdefault(__name__, {})
    return keys


def _parse_toml(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        position = re.search(r" \(at line \d+, column \d+\)$", str(error))
        raise ConfigError(f"This is not valid TOML{position[0] if position else ''}; put text in quotes.") from None


def _defaults(context: typer.Context, settings: Any) -> dict[str, Any]:
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        raise ConfigError("The file must hold settings by flag name, such as `max-tokens: 64`.")
    # One file can serve all commands: what is below a command's name is for that command alone.
    commands = _command_names(context.find_root().command)
    sections = {key: value for key, value in settings.items() if key in commands and isinstance(value, dict)}
    defaults = _flag_values(context, {key: value for key, value in settings.items() if key not in sections})
    with at(command := _command_name(context)):
        return defaults | _flag_values(context, sections.get(command, {}))


def _flag_values(context: typer.Context, settings: dict[str, Any]) -> dict[str, Any]:
    """Return each setting as text, by its parameter's name, so that it is checked exactly as the flag would be."""
    options = {
        flag.removeprefix("--"): option
        for option in context.command.params
        for flag in option.opts
        if flag.startswith("--") and flag != "--config"
    }
    values: dict[str, Any] = {}
    for key, value in settings.items():
        flag = key.replace("_", "-")
        with at(key):
            if not (option := options.get(flag)):
                raise _unknown(key, options, _command_name(context))
            if value is None:
                continue
            if (name := option.name or flag) in values:
                raise Refused(f"--{flag} is set twice, in two spellings; keep one.")
            config_keys(context)[name] = key
            if option.multiple or option.nargs > 1:
                values[name] = [_as_text(flag, each) for each in (value if isinstance(value, list) else [value])]
            else:
                values[name] = _as_text(flag, value)
    return values


def _as_text(flag: str, value: Any) -> str:
    if isinstance(value, dict | list):
        raise Refused(f"{flag!r} must be a single value, or a list of them if its flag can be repeated.")
    if isinstance(value, datetime.datetime | datetime.time):  # TOML does not keep their spelling.
        raise Refused(f"{flag!r} has a time of day; put it in quotes.")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _unknown(key: str, flags: Collection[str], command: str) -> Refused:
    suggestion = did_you_mean(key.replace("_", "-"), flags, spell=repr, cutoff=0.75)
    remedy = suggestion or "remove it, or put it below its own command's name."
    # A missing space or colon makes a key of a value, so only plain words are quoted.
    named = f"the unknown setting {key!r}" if re.fullmatch(r"[a-z_ -]{1,40}", key) else "an unknown setting"
    return Refused(f"It has {named} for `{command}`; {remedy}")


def _command_name(context: typer.Context) -> str:
    return context.command_path.partition(" ")[2]


def _command_names(group: Any) -> list[str]:
    """Return the names of all commands below a group, such as `run` and `recipe run`."""
    commands = getattr(group, "commands", {}).items()
    return [f"{name} {inner}".strip() for name, command in commands for inner in _command_names(command) or [""]]
