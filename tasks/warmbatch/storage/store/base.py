"""The interface of a store."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, Protocol

PROBE_KEY = "create-only-probe"  # It is empty. Writing it twice shows whether a bucket refuses to overwrite.


class Store(Protocol):
    def prepare(self) -> None:
        """Called once by each process that writes to the store, to check it and tidy it."""

    def get(self, key: str) -> BinaryIO | None:
        """A stream that the caller closes, or None if there is no such key."""

    def create(self, key: str, content: Iterable[bytes]) -> bool:
        """Store the content whole and durably, unless the key exists. Returns whether this call made it."""

    def list(self, prefix: str) -> Iterator[str]:
        """The keys below a prefix that ends in a slash, in order."""

    def names(self, prefix: str, after: str = "", at_once: int = 1000) -> Iterator[str]:
        """What follows a prefix that has no folders, in order. `at_once` is how many the caller expects to read."""

    def folders(self, prefix: str) -> Iterator[str]:
        """The names that come next in the longer keys below a prefix, in order. Some may have no keys left."""

    def delete(self, key: str) -> None:
        """A key that does not exist is no error."""

    def delete_all(self, prefix: str) -> None:
        """Keys that are written meanwhile may stay."""


def fetch(store: Store, key: str) -> bytes | None:
    if (stream := store.get(key)) is None:
        return None
    with stream:
        return stream.read()
