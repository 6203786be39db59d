"""Where the products of a start-up are kept for the next one, on any machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
import xxhash


class StartupCache(Protocol):
    """Holds folders of plain files. Its methods raise a `WarmbatchError` if it cannot be read or written.

    The folders that are passed to it exist, and those that it is to fill are empty.
    """

    def restore(self, key: str, folder: Path) -> bool:
        """Fill the folder with the files under a key, and return whether there were any."""

    def save(self, key: str, folder: Path) -> None:
        """Save a folder's files, unless the key already has some."""

    def names(self, key: str) -> list[str]:
        """Return each NAME for which `key/NAME` may have files."""

    def delete(self, key: str) -> None:
        """Delete the files under a key, and under the keys below it."""

    def get_or_create(self, key: str, folder: Path, make: Callable[[Path], None]) -> None:
        """Fill the folder with the files under a key, which are made if there are none.

        Of all who ask at once, one calls `make` and the others wait. Another takes over if that one dies.
        """


def cache_key(kind: str, **facts: object) -> str:
    return f"{kind}/{digest_of(facts)}"


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))
