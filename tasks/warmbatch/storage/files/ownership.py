"""Tells a folder that we wrote from someone else's, by a list of its files that we leave in it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from warmbatch.storage.files.base import FINISHED, Folder
from warmbatch_worker.errors import Refused

LISTING = ".warmbatch-output"  # Readers of tables skip a hidden file.
_HARMLESS = re.compile(rf"{re.escape(LISTING)}|{FINISHED}|(.*/)?\.DS_Store")


class LegacyLayout(NamedTuple):
    """How to recognize a folder of ours that has no list, since an earlier release wrote it."""

    marker: str  # The name of a file that only we write.
    pattern: str  # A regular expression that matches all its files.


def listing(sizes: Iterable[tuple[str, int]]) -> bytes:
    """Return the content of the list, given each file's path and size."""
    return msgspec.json.encode(sorted({entry for entry in sizes if not _HARMLESS.fullmatch(entry[0])})) + b"\n"


def check_is_ours(folder: Folder, legacy_layout: LegacyLayout | None, option: str) -> None:
    """Refuse a folder that holds any file which is not as we wrote it."""
    sizes = folder.sizes()
    if LISTING in sizes:
        ours = _listed(folder)
    elif legacy_layout and legacy_layout.marker in sizes:
        ours = {(path, size) for path, size in sizes.items() if re.fullmatch(legacy_layout.pattern, path)}
    else:
        ours = set()
    for path, size in sorted(sizes.items()):
        if (path, size) not in ours and not _HARMLESS.fullmatch(path):
            raise Refused(
                f"Cannot write {folder}: it holds {path}, which warmbatch has no record of writing, or which has "
                f"changed since; move that away, or choose another {option}."
            )


def _listed(folder: Folder) -> set[tuple[str, int]]:
    with folder.files()[LISTING].open() as stream:
        try:
            return msgspec.json.decode(stream.read(), type=set[tuple[str, int]])
        except (msgspec.DecodeError, UnicodeDecodeError):
            return set()
