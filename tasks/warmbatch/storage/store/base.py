"""The interface of a store."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO, Protocol

PROBE_KEY = "create-only-probe"  # It is empty. Writing it twice shows whether a bucket refuses to overwrite.


class Store(Protocol):
    def prepare(self) -> None:
        """Check the store and tidy it. Each process that writes to it calls this once."""

    def get(self, key: str) -> BinaryIO | None:
        """Return a stream that the caller closes, or None if there is no such key."""

    def create(self, key: str, content: Iterable[bytes]) -> bool:
        """Store the content whole and durably, unless the key exists. Return whether this call made it."""

    def list(self, prefix: str) -> Iterator[str]:
        """Yield the keys below a prefix that ends in a slash, in order."""

    def names(self, prefix: str, after: str = "", at_once: int = 1000) -> Iterator[str]:
        """Yield in order what follows the prefix in each key. The prefix must have no folders below it.

        Only names that sort after `after` are given. `at_once` is how many the caller expects to read.
        """

    def folders(self, prefix: str) -> Iterator[str]:
        """Yield in order the names of the folders directly below a prefix. Some may have no keys left."""

    def size(self, prefix: str) -> int:
        """Return the bytes that the keys below a prefix hold together."""

    def delete(self, key: str) -> None:
        """Delete the key. It is no error if it does not exist."""

    def remove_if_empty(self, prefix: str) -> None:
        """Remove what is left of a folder whose keys have all been deleted."""

    def delete_all(self, prefix: str) -> None:
        """Delete every key below the prefix. Keys that are written meanwhile may stay."""


def fetch(store: Store, key: str) -> bytes | None:
    """Return a key's whole content, or None if there is no such key."""
    if (stream := store.get(key)) is None:
        return None
    with stream:
        return stream.read()
