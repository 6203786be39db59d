"""Suggests the name that a user probably meant."""

import difflib
from collections.abc import Callable, Iterable

# How alike two names must be, from 0 to 1.
SIMILAR = 0.6
NEARLY_EQUAL = 0.85  # For where an unknown name is often no misspelling, but another program's field.


def backticked(name: str) -> str:
    return f"`{name}`"


def close_names(name: str, known: Iterable[str], *, limit: int = 1, cutoff: float = SIMILAR) -> list[str]:
    """Return the known names that are most like `name`, the closest first."""
    return difflib.get_close_matches(name, known, n=limit, cutoff=cutoff)


def did_you_mean(
    name: str, known: Iterable[str], *, spell: Callable[[str], str] = backticked, cutoff: float = SIMILAR
) -> str | None:
    """Return "did you mean X?" for the closest known name, written by `spell`, or None if no name is close."""
    close = close_names(name, known, cutoff=cutoff)
    return f"did you mean {spell(close[0])}?" if close else None
