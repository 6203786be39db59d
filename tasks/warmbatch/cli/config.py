"""`--config`: a file of flags, which the command line and `WARMBATCH_*` variables both override."""

import difflib
import tomllib
from pathlib import Path
from typing import Any

import typer
import yaml

from warmbatch_worker.errors import Refused


def apply_config(context: typer.Context, path: Path | None) -> None:
    if path is None:
        return
    options = {
        flag.removeprefix("--"): option
        for option in context.command.params
        for flag in option.opts
        if flag.startswith("--") and flag != "--config"
    }
    defaults: dict[str, Any] = {}
    settings, name = _read(path), context.command_path.partition(" ")[2]
    commands = _command_names(context.find_root().command)
    # One file can serve all commands: what is below a command's name is for that command alone.
    sections = {key: settings.pop(key) for key in commands if isinstance(settings.get(key), dict)}
    for key, value in (*settings.items(), *sections.get(name, {}).items()):
        flag = str(key).replace("_", "-")
        if not (option := options.get(flag)):
            near = difflib.get_close_matches(flag, options, n=1, cutoff=0.75)
            remedy = f"did you mean {near[0]!r}?" if near else "remove it, or put it below its own command's name."
            raise Refused(f"{path} has the unknown setting {key!r} for `{name}`; {remedy}")
        values = value if option.multiple and isinstance(value, list) else [value]
        if any(isinstance(each, dict | list) for each in values):
            raise Refused(f"In {path}, {key!r} must be a single value{' or a list of them' * option.multiple}.")
        if value is not None:  # As text, so that it is checked exactly as the flag would be.
            defaults[option.name or flag] = list(map(str, values)) if option.multiple else str(value)
    context.default_map = defaults


def _command_names(group: Any) -> list[str]:
    """Such as `run` and `recipe run`."""
    commands = getattr(group, "commands", {}).items()
    return [f"{name} {inner}".strip() for name, command in commands for inner in _command_names(command) or [""]]


def _read(path: Path) -> dict[Any, Any]:
    try:
        content = path.read_bytes()
        settings = tomllib.loads(content.decode("utf-8-sig")) if path.suffix == ".toml" else yaml.safe_load(content)
    except OSError as error:
        raise Refused(
            f"Cannot read the settings in {path}: {(error.strerror or '').lower()}; check --config."
        ) from error
    except yaml.MarkedYAMLError as error:  # Its own words quote the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refused(f"Cannot read the settings in {path}: line {line} is not valid YAML; try quotes.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise Refused(f"Cannot read the settings in {path}: {' '.join(str(error).split())}.") from error
    if not isinstance(settings or {}, dict):
        raise Refused(f"{path} must hold settings by flag name, such as `max-tokens: 64`.")
    return settings or {}
