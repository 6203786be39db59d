"""Finds the column that a user means, whatever spaces or letter case its header has."""

import re
import unicodedata
from collections.abc import Sequence

from warmbatch.validation.suggestions import close_names
from warmbatch_worker.errors import Refused

_SHOWN = 12
_TEMPLATES = ("--prompt", "--system")


def plain_name(name: str) -> str:
    """What a template can call it: `First Name` is `first_name`, and `2024` is `_2024`."""
    plain = re.sub(r"\W+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")
    return plain if plain.isidentifier() else f"_{plain}"


def find_column(wanted: str, columns: Sequence[str], user: str, lack: str = "the table does not have") -> str:
    if wanted in columns:
        return wanted
    alike = [column for column in columns if plain_name(column) == plain_name(wanted)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise Refused(f"{user} names {wanted!r}, which could be {_listed(alike, ' or ')}; rename one of them.")
    by_plain = {plain_name(column): column for column in columns}
    near = [by_plain[name] for name in close_names(plain_name(wanted), by_plain, limit=3)]
    remedy = f"did you mean {_listed(near, ' or ')}?" if near else f"it has {_listed(columns, ', ') or 'none'}."
    if spelt := next((column for column in near if not column.isidentifier() and user in _TEMPLATES), None):
        remedy += f" A template calls {spelt[:60]!r} {plain_name(spelt)[:60]}."
    raise Refused(f"{user} needs the column {wanted!r}, which {lack}; {remedy}")


def free_name(name: str, taken: Sequence[str]) -> str:
    """For an answer's column. Letter case does not tell columns apart in SQL."""
    while name.casefold() in {each.casefold() for each in taken}:
        name = f"answer_{name}"
    return name


def _listed(columns: Sequence[str], joint: str) -> str:
    more = [f"{len(columns) - _SHOWN:,} more"] * (len(columns) > _SHOWN)
    return joint.join([*(repr(column[:60]) for column in columns[:_SHOWN]), *more])
