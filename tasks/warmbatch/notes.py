"""A note is what a user should know about how an input was read, such as rows that were skipped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

_MAX_NOTES = 100  # They are stored in one record, and an input decides how many there are.


@dataclass
class _Collector:
    is_quiet: bool
    notes: list[str] = field(default_factory=list)


_collector: ContextVar[_Collector | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    """Log the note, and add it to the list that this thread is collecting. A collected note is not repeated."""
    collector = _collector.get()
    if collector is None:
        log.info(text)
    elif text not in collector.notes:
        collector.notes.append(text)
        if not collector.is_quiet:
            log.info(text)


@contextmanager
def collecting_notes(quietly: bool = False) -> Iterator[list[str]]:
    """Yield a list that receives the notes which this thread makes within the block.

    `quietly` keeps them out of the log, which on a controller is no place for words about a user's data.
    """
    collector = _Collector(quietly)
    token = _collector.set(collector)
    try:
        yield collector.notes
    finally:
        _collector.reset(token)


def collected_notes() -> list[str]:
    """Return the notes that this thread has collected so far, as they are to be stored."""
    notes = collector.notes if (collector := _collector.get()) else []
    if len(notes) <= _MAX_NOTES:
        return list(notes)
    return [*notes[:_MAX_NOTES], f"{len(notes) - _MAX_NOTES:,} more notes are left out."]
