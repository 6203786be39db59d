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
    names = {
        flag.removeprefix("--"): option.name
        for option in context.command.params
        for flag in option.opts
        if flag.startswith("--") and flag != "--config"
    }
    defaults: dict[str, Any] = {}
    for key, value in _read(path).items():
        flag = str(key).replace("_", "-")
        if not (name := names.get(flag)):
            near = difflib.get_close_matches(flag, names, n=1)
            raise Refused(
                f"{path} has the unknown setting {key!r}; " + (f"did you mean {near[0]!r}?" if near else "remove it.")
            )
        if isinstance(value, dict | list):
            raise Refused(f"In {path}, {key!r} must be a single value.")
        if value is not None:  # As text, so that it is checked exactly as the flag would be.
            defaults[name] = str(value)
    context.default_map = defaults


def _read(path: Path) -> dict[Any, Any]:
    try:
        content = path.read_bytes()
        settings = tomllib.loads(content.decode("utf-8-sig")) if path.suffix == ".toml" else yaml.safe_load(content)
    except OSError as error:
        raise Refused(
            f"Cannot read the settings in {path}: {(error.strerror or '').lower()}; check --config."
        ) from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise Refused(f"Cannot read the settings in {path}: {' '.join(str(error).split())}.") from error
    if not isinstance(settings or {}, dict):
        raise Refused(f"{path} must hold settings by flag name, such as `max-tokens: 64`.")
    return settings or {}
