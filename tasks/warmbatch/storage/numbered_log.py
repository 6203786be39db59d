"""An append-only log of numbered records, through which processes agree without a lock.

Entry N is the key `FOLDER/0000000N.json`, and a store lets only one writer create a key. So a writer reads the log,
decides what comes next, and tries to append that under the next number. If another writer took the number first, the
decision rested on an old state, and the writer reads again.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic

from warmbatch.storage import keys, records
from warmbatch.storage.records import Stored
from warmbatch.storage.store.base import Store, fetch

_ENTRY_NAME = re.compile(r"(\d{8,})\.json")


def entry_number(key: str) -> int | None:
    """Return the number in an entry's key, or None if the key is not an entry's."""
    match = _ENTRY_NAME.fullmatch(key.rpartition("/")[2])
    return int(match[1]) if match else None


@dataclass(frozen=True)
class LogTail(Generic[Stored]):
    """The end of a log at the moment when it was read."""

    last: Stored | None
    next_number: int


class NumberedLog(Generic[Stored]):
    def __init__(
        self, store: Store, folder: str, kind: type[Stored], *, check: Callable[[bytes, str], None] | None = None
    ) -> None:
        """`check` sees each entry's bytes and key before they are decoded, and may refuse a newer format."""
        self._store = store
        self._folder = folder
        self._kind = kind
        self._check = check

    def numbers(self) -> list[int]:
        """Return the entries' numbers in rising order. It takes one listing."""
        numbers = map(entry_number, self._store.names(self._folder))
        return sorted(number for number in numbers if number is not None)

    def next_number(self) -> int:
        return max(self.numbers(), default=-1) + 1

    def has(self, number: int) -> bool:
        return records.exists(self._store, self._key(number))

    def get(self, number: int) -> Stored | None:
        key = self._key(number)
        data = fetch(self._store, key)
        if data is None:
            return None
        if self._check:
            self._check(data, key)
        return records.decode_checked(self._kind, data, key)

    def require(self, number: int) -> Stored:
        record = self.get(number)
        if record is None:
            raise records.missing(self._key(number))
        return record

    def tail(self) -> LogTail[Stored]:
        """Return the last entry and the number after it. It takes one listing and one read."""
        return self._tail_before(self.next_number())

    def tail_by_bisection(self) -> LogTail[Stored]:
        """Return what `tail` does without a listing. It is for a long log from which nothing is ever deleted."""
        beyond = 1
        while self.has(beyond - 1):
            beyond *= 4
        return self._tail_before(bisect_left(range(beyond), True, key=lambda number: not self.has(number)))

    def read_all(self) -> tuple[list[Stored], int]:
        """Return every entry, oldest first, and the number after the last."""
        numbers = self.numbers()
        return [self.require(number) for number in numbers], max(numbers, default=-1) + 1

    def newest_first(self) -> Iterator[tuple[int, Stored]]:
        """Yield each entry with its number, reading it only when it is needed. One deleted meanwhile is skipped."""
        for number in reversed(self.numbers()):
            if (record := self.get(number)) is not None:
                yield number, record

    def try_append(self, number: int, record: Stored) -> bool:
        """Store the record under this number, unless another writer has taken it. Return whether this call did."""
        return records.write(self._store, self._key(number), record)

    def create_if_absent(self, number: int, record: Stored) -> Stored:
        """Try to append the record, and return the one that has the number, whoever wrote it."""
        return record if self.try_append(number, record) else self.require(number)

    def append(self, record: Stored) -> int:
        """Append a record that does not depend on the entries before it, and return its number."""
        while True:
            number = self.next_number()
            if self.try_append(number, record):
                return number

    def delete(self, number: int) -> None:
        """Delete an entry. That frees its number, so `try_append` no longer refuses a writer who read before it."""
        self._store.delete(self._key(number))

    def _tail_before(self, next_number: int) -> LogTail[Stored]:
        return LogTail(last=self.require(next_number - 1) if next_number else None, next_number=next_number)

    def _key(self, number: int) -> str:
        return keys.log_entry(self._folder, number)
