"""Repeats a request to a server through an outage, with exponential backoff."""

import random
import time
from collections.abc import Iterator
from itertools import count

OUTAGE_SECONDS = 300.0
FIRST_CONTACT_SECONDS = 3.0  # A server that has never answered is more likely a wrong address than an outage.
_LONGEST_PAUSE_SECONDS = 5.0


class Backoff:
    """The retry policy for one server."""

    def __init__(self, first_pause_seconds: float, *, fail_fast: bool = False) -> None:
        """With `fail_fast`, it gives up within seconds even on a server that has answered before."""
        self._first_pause_seconds = first_pause_seconds
        self._fail_fast = fail_fast
        self._has_answered = False

    @property
    def retry_seconds(self) -> float:
        return OUTAGE_SECONDS if self._has_answered and not self._fail_fast else FIRST_CONTACT_SECONDS

    def note_answer(self) -> None:
        self._has_answered = True

    def attempts(self) -> Iterator[int]:
        """Yield 0, 1, 2 and so on for the tries of one request, with pauses between them, until its time is up."""
        began = time.monotonic()
        pause = self._first_pause_seconds
        for attempt in count():
            yield attempt
            if time.monotonic() - began >= self.retry_seconds:
                return
            time.sleep(pause * random.uniform(0.5, 1.0))  # The jitter keeps many clients from returning at once.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
