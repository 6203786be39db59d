"""The interfaces of the files and folders that the user names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Protocol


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


FINISHED = "_SUCCESS"  # Hadoop's mark of a whole folder, which readers skip.


class Folder(Protocol):
    """A table in several files."""

    @property
    def identity(self) -> str: ...

    def files(self) -> dict[str, File]:
        """At any depth, by their paths within it."""

    def sizes(self) -> dict[str, int]:
        """The same files' sizes in bytes."""

    def check_writable(self, flag: str) -> None:
        """Refuse a folder that cannot be replaced, or that holds anything which we did not write."""

    def replace_whole(self, flag: str) -> AbstractContextManager[Callable[[str], File]]:
        """Gives a maker of parts, by name. They replace the old ones when the block ends without an error."""

    def beside(self, name: str) -> str: ...


def part_name(number: int, suffix: str) -> str:
    return f"part-{number:05}{suffix}"
