"""The interface of a file that the user names."""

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
