"""Where the products of a start-up are kept for the next one, on any machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
import xxhash


class StartupCache(Protocol):
    """It holds folders of plain files. The folders passed to it exist, and are empty where it fills them."""

    def restore(self, key: str, folder: Path) -> bool:
        """Returns whether it had one."""

    def save(self, key: str, folder: Path) -> None:
        """The first to be saved under a key stands."""

    def get_or_create(self, key: str, folder: Path, make: Callable[[Path], None]) -> None:
        """Of all who ask at once, one calls `make` and the others wait. Another takes over if that one dies."""


def cache_key(kind: str, **facts: object) -> str:
    return f"{kind}/{digest_of(facts)}"


def digest_of(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value, order="sorted"))
