"""The kinds of value that the keys of several steps, and of the recipe itself, have in common."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from warmbatch.jobs.options import Encoding, MediaOptions, Options, Text

Jinja = Annotated[str, Field(min_length=1)]  # The text of a template or an expression.
ONE_OR_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def short_for(key: str) -> BeforeValidator:
    """Let a plain string stand for a mapping that has only this key."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class TableFile(Options):
    table: Text
    encoding: Encoding | None = None
    backslash_escapes: bool = False
    sheet: Text | None = None


class TableColumn(TableFile):
    column: Text | None = None


class SourceTable(MediaOptions, TableFile):
    """The images that it names may be in its own folder, or where these keys allow."""
