"""Sorts more than fits in memory."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from warmbatch_worker.errors import WarmbatchError


class Sorter:
    """Orders values by key, then by number."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("PRAGMA cache_size = -16384")  # KiB, which is also what a sort holds before it spills.
        database.execute("CREATE TABLE items (key BLOB, number INTEGER, value BLOB)")

    def add(self, key: bytes, number: int, value: bytes = b"") -> None:
        self._database.execute("INSERT INTO items VALUES (?, ?, ?)", (key, number, value))

    def __iter__(self) -> Iterator[tuple[bytes, int, bytes]]:
        return self._database.execute("SELECT key, number, value FROM items ORDER BY key, number")


@contextmanager
def disk_sorter() -> Iterator[Sorter]:
    try:
        # A database without a name is a temporary file that vanishes with the process, even after `kill -9`.
        with closing(sqlite3.connect("")) as database:
            yield Sorter(database)
    except sqlite3.OperationalError as error:
        raise WarmbatchError(
            f"Cannot sort the rows in the temporary folder: {error}; make room there or point TMPDIR at a larger "
            "disk, then run the same command again."
        ) from error
