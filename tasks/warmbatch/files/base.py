"""The interfaces of the files and folders that the user names."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Protocol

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


FINISHED = "_SUCCESS"  # Hadoop's mark of a whole folder, which readers skip.


def part_name(number: int, suffix: str) -> str:
    return f"part-{number:05}{suffix}"


def check_holds_only_parts(folder: Folder, flag: str) -> None:
    ours = re.compile(rf"part-\d{{5,}}\.[a-z.]+|{FINISHED}|\.DS_Store")
    if other := next((path for path in folder.files() if not ours.fullmatch(path)), None):
        raise Refused(f"Cannot write {folder}: it holds {other}, which is no part of an output; choose another {flag}.")
