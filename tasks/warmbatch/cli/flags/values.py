"""Reads the values that the command line cannot take as they are: files, JSON, and NAME=VALUE pairs."""

import os
import re
from pathlib import Path
from typing import Any

from warmbatch.formats.text_files import read_text
from warmbatch.storage.addresses import file_at
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import as_flag, option_name


def read_file(name: str, address: str) -> str:
    """Return the text of the file that this option names."""
    try:
        return read_text(file_at(address))
    except Refused as error:
        raise Refused(f"{option_name(name)}: {error}") from error


def text_or_file(name: str, text: str | None, address: str | None) -> str | None:
    """Return the value of an option that is given either as `--name` or as `--name-file`."""
    if text and re.fullmatch(r"[^\s{]{1,200}\.\w+", text) and Path(text).is_file():
        raise Refused(f"{option_name(name)} is the template itself; to read {text}, use {as_flag(f'{name}_file')}.")
    if address is None:
        return text
    if text is not None:
        raise Refused(f"{option_name(name)} and {option_name(f'{name}_file')} cannot be combined; leave one out.")
    return read_file(f"{name}_file", address).removesuffix("\n")  # Editors end a file with one.


def json_or_file(name: str, text: str) -> Any:
    """Return a JSON object that is given as it is, or in the file at an address."""
    try:
        return parse_json(text if text.lstrip().startswith("{") else read_file(name, text), subject="It")
    except BadRequest as error:
        raise Refused(f"Cannot read {option_name(name)}. {error}") from None


def name_value_pairs(option: str, pairs: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not name or not equals or name in values:
            raise Refused(
                f"Each {option_name(option)} must be NAME=VALUE with a name of its own, which {name + equals!r} is not."
            )
        values[name] = value
    return values


def variable_in_use(own_variable: object, name: str) -> str:
    """Return the name of the environment variable that has set an option."""
    if isinstance(own_variable, str) and os.environ.get(own_variable):
        return own_variable
    return f"WARMBATCH_{name.upper()}"
