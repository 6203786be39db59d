"""The interfaces of the files and folders that the user names."""

import posixpath
from collections.abc import Callable
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import IO, Protocol


class File(Protocol):
    """Its `str` is its name in messages. `option` is the option by which the user can name another."""

    @property
    def identity(self) -> str:
        """Return a string that is the same for two names of one file."""

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Open it for reading. The stream is a regular file, so it can be read more than once."""

    def check_writable(self, option: str) -> None:
        """Refuse a file that `replace_whole` would fail on, before any work is spent on it."""

    def replace_whole(self, option: str) -> AbstractContextManager[IO[bytes]]:
        """Open it for writing. What is written appears when the block ends without an error, and else not at all."""

    def beside(self, name: str) -> str:
        """Return the address of a file with this name in the same folder."""


FINISHED = "_SUCCESS"  # This is Hadoop's marker of a whole folder, which readers skip.


class Folder(Protocol):
    """A table in several files."""

    @property
    def identity(self) -> str: ...

    def files(self) -> dict[str, File]:
        """Return its files at any depth, by their paths within it."""

    def sizes(self) -> dict[str, int]:
        """Return the same files' sizes in bytes."""

    def check_writable(self, option: str) -> None:
        """Refuse a folder that cannot be replaced, or that holds anything which we did not write."""

    def replace_whole(self, option: str) -> AbstractContextManager[Callable[[str], File]]:
        """Give a function that makes a file by name. The files replace the old ones if the block ends well."""

    def beside(self, name: str) -> str: ...


def part_name(number: int, suffix: str) -> str:
    return f"part-{number:05}{suffix}"


def matches(path: str, patterns: list[str]) -> bool:
    """Return whether any pattern matches. As in a shell, `*` stays within one folder, and `**` does not."""
    for pattern in map(posixpath.normpath, patterns):
        if "**" in pattern:
            if fnmatchcase(path, pattern.replace("**/", "*")):
                return True
        elif fnmatchcase(path, pattern) and path.count("/") == pattern.count("/"):
            return True
    return False
