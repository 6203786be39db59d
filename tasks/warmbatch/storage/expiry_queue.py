"""Queues of things to delete at a given time.

An entry is an empty key whose name begins with the time. A listing is in order, so it can stop at the first entry that
is not due. Whoever has dealt with an entry deletes its key.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from warmbatch.storage import keys
from warmbatch.storage.store.base import Store

_TIME_DIGITS = 12


@dataclass(frozen=True)
class ExpiryQueue:
    folder: str
    separator: str  # It stands between the time and the name.

    def add(self, store: Store, time: float, name: str) -> None:
        store.create(self._key_prefix(time) + name, [])

    def due(self, store: Store, now: float) -> Iterator[tuple[str, str]]:
        """Yield the key and the name of each entry whose time has passed, oldest first."""
        not_due = self._key_prefix(now)
        for key in store.list(self.folder):
            if key >= not_due:
                return
            yield key, key[len(not_due) :]

    def _key_prefix(self, time: float) -> str:
        """Return how the keys for this time begin. It is rounded up to a second, so that no entry is due early."""
        return f"{self.folder}{int(time) + 1:0{_TIME_DIGITS}}{self.separator}"


JOB_DELETIONS = ExpiryQueue(keys.JOB_DELETIONS, "-")  # A name is a job's id.
FILE_EXPIRIES = ExpiryQueue(keys.FILE_EXPIRIES, ".")  # A name is TEAM.FILE_ID.
