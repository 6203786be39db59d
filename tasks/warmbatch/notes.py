"""Notes: what a user should know about how an input was read, such as rows that were skipped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger(__name__)

_collected: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    """Log the note, and add it to the list that this thread is collecting. A collected note is not repeated."""
    notes = _collected.get()
    if notes is not None:
        if text in notes:
            return
        notes.append(text)
    log.info(text)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Yield a list that receives the notes which this thread makes within the block."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)
