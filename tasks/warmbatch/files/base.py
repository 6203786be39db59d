"""The interfaces of the files and folders that the user names."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, NamedTuple, Protocol

from warmbatch_worker.errors import Refused


class File(Protocol):
    """Its `str` is its name in messages. `flag` is the option by which the user can name another."""

    @property
    def identity(self) -> str:
        """The same for two names of one file."""

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """For reading, as often as needed: the stream is a regular file."""

    def check_writable(self, flag: str) -> None:
        """Refuse a file that `replace_whole` would fail on, before any work is spent on it."""

    def replace_whole(self, flag: str) -> AbstractContextManager[IO[bytes]]:
        """What is written appears when the block ends without an error, and else not at all."""

    def beside(self, name: str) -> str:
        """The address of a neighbour."""


class Contents(NamedTuple):
    """What a folder may hold for us to replace it."""

    names: str  # A pattern.
    mark: str | None = None  # Where the names alone could be a user's: the file that is written first.


FINISHED = "_SUCCESS"  # Hadoop's mark of a whole folder, which readers skip.
PARTS = Contents(r"part-\d{5,}\.[a-z.]+")


class Folder(Protocol):
    """A table in several files."""

    @property
    def identity(self) -> str: ...

    def files(self) -> dict[str, File]:
        """At any depth, by their paths within it."""

    def check_writable(self, flag: str) -> None: ...

    def replace_whole(self, flag: str) -> AbstractContextManager[Callable[[str], File]]:
        """Gives a maker of parts, by name. They replace the old ones when the block ends without an error."""

    def beside(self, name: str) -> str: ...


def part_name(number: int, suffix: str) -> str:
    return f"part-{number:05}{suffix}"


def check_holds_only(contents: Contents, folder: Folder, flag: str) -> None:
    paths = folder.files()
    names = contents.names if contents.mark is None or contents.mark in paths else FINISHED
    ours = re.compile(rf"{names}|{FINISHED}|(.*/)?\.DS_Store")
    if other := next((path for path in paths if not ours.fullmatch(path)), None):
        raise Refused(f"Cannot write {folder}: it holds {other}, which is no part of an output; choose another {flag}.")
