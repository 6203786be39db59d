"""Finds the column that a user means, whatever spaces or letter case its header has."""

import re
import unicodedata
from collections.abc import Sequence

from warmbatch.validation.suggestions import close_names
from warmbatch_worker.errors import Refused

_MAX_LISTED = 12


def plain_name(name: str) -> str:
    """Return what a template can call the column: `First Name` is `first_name`, and `2024` is `_2024`."""
    plain = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
    return plain if plain.isidentifier() else f"_{plain}"


def find_column(
    wanted: str, columns: Sequence[str], user: str, lack: str = "the table does not have", *, in_template: bool = False
) -> str:
    """Return the column that `wanted` means, or refuse it.

    In the refusal, `user` is the option that names the column, and `lack` says where it was not found.
    """
    if wanted in columns:
        return wanted
    alike = [column for column in columns if plain_name(column) == plain_name(wanted)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise Refused(f"{user} names {wanted!r}, which could be {_listed(alike, ' or ')}; rename one of them.")
    by_plain_name = {plain_name(column): column for column in columns}
    close = [by_plain_name[name] for name in close_names(plain_name(wanted), by_plain_name, limit=3)]
    remedy = f"did you mean {_listed(close, ' or ')}?" if close else f"it has {_listed(columns, ', ') or 'none'}."
    if in_template and (unspellable := next((column for column in close if not column.isidentifier()), None)):
        remedy += f" A template calls {unspellable[:60]!r} {plain_name(unspellable)[:60]}."
    raise Refused(f"{user} needs the column {wanted!r}, which {lack}; {remedy}")


def free_name(name: str, taken: Sequence[str]) -> str:
    """Return a name for an answer's column that is not taken in any letter case, since SQL ignores case."""
    while name.casefold() in {each.casefold() for each in taken}:
        name = f"answer_{name}"
    return name


def _listed(columns: Sequence[str], separator: str) -> str:
    names = [repr(column[:60]) for column in columns[:_MAX_LISTED]]
    if len(columns) > _MAX_LISTED:
        names.append(f"{len(columns) - _MAX_LISTED:,} more")
    return separator.join(names)
