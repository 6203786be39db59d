"""Sorts and looks up more than fits in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from warmbatch_worker.errors import WarmbatchError


class Sorter:
    """It gives back what was added, ordered by key and then by number."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE items (key BLOB, number INTEGER, value BLOB)")

    def add(self, key: bytes, number: int, value: bytes = b"") -> None:
        self._database.execute("INSERT INTO items VALUES (?, ?, ?)", (key, number, value))

    def __iter__(self) -> Iterator[tuple[bytes, int, bytes]]:
        return self._database.execute("SELECT key, number, value FROM items ORDER BY key, number")


class Index:
    """It maps each key to the first value that was added for it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE items (key BLOB PRIMARY KEY, value BLOB)")

    def add(self, key: bytes, value: bytes) -> None:
        self._database.execute("INSERT OR IGNORE INTO items VALUES (?, ?)", (key, value))

    def get(self, key: bytes) -> bytes | None:
        found = self._database.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        return found[0] if found else None


@contextmanager
def disk_sorter() -> Iterator[Sorter]:
    with _database() as database:
        yield Sorter(database)


@contextmanager
def disk_index() -> Iterator[Index]:
    with _database() as database:
        yield Index(database)


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    try:
        # A database without a name is a temporary file that vanishes with the process, even after `kill -9`.
        with closing(sqlite3.connect("")) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute(
                "PRAGMA cache_size = -16384"
            )  # The unit is KiB. It is also what a sort holds before it spills.
            yield database
    except sqlite3.OperationalError as error:
        raise WarmbatchError(
            f"Cannot sort the rows in the temporary folder: {error}; make room there or point TMPDIR at a larger "
            "disk, then run the same command again."
        ) from error
