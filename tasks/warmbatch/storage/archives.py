"""Files of any size in a store: a tar file in parts, and an index of those that is written last."""

import io
import secrets
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from warmbatch.errors import CorruptRecord
from warmbatch.storage.store.base import Store, fetch

_PART_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20
_INDEX = "index"  # It has a line for each part with the part's name, which ends in its digest.


def has_files(store: Store, prefix: str) -> bool:
    return fetch(store, prefix + _INDEX) is not None


def save_files(store: Store, prefix: str, paths: Iterable[Path]) -> None:
    """Store the files under the prefix, unless it has some. Of several writers, the first to finish wins."""
    if has_files(store, prefix):
        return
    parts = _PartWriter(store, prefix)
    with tarfile.open(fileobj=parts, mode="w|", bufsize=_BLOCK_BYTES, dereference=True) as files:
        for path in paths:
            files.add(path, path.name)
    parts.end_part()
    if not store.create(prefix + _INDEX, (f"{name}\n".encode() for name in parts.names)):
        store.delete_all(prefix + parts.folder)


def restore_files(store: Store, prefix: str, folder: Path) -> bool:
    """Write the files that are stored under the prefix into the folder. Return whether there were any."""
    if (index := fetch(store, prefix + _INDEX)) is None:
        return False
    parts = (_checked_part(store, prefix, name) for name in index.decode(errors="replace").split())
    with tarfile.open(fileobj=_PartReader(parts), mode="r|", bufsize=_BLOCK_BYTES) as files:
        for member in files:
            if (content := files.extractfile(member)) and member.isfile():
                with content, (folder / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(content, file, _BLOCK_BYTES)
    return True


def _checked_part(store: Store, prefix: str, name: str) -> bytes:
    part = fetch(store, prefix + name)
    if part is None or not name.endswith(xxhash.xxh3_128_hexdigest(part)):
        raise CorruptRecord(f"{prefix} in {store} is damaged; delete it, so that it can be made again.")
    return part


class _PartWriter(io.RawIOBase):
    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self._buffer = bytearray()
        self.folder = f"parts-{secrets.token_hex(8)}/"
        self.names: list[str] = []

    def write(self, data: Any) -> int:
        self._buffer += data
        if len(self._buffer) >= _PART_BYTES:
            self.end_part()
        return len(data)

    def end_part(self) -> None:
        if part := bytes(self._buffer):
            self.names.append(f"{self.folder}{len(self.names):05}-{xxhash.xxh3_128_hexdigest(part)}")
            self._store.create(self._prefix + self.names[-1], [part])
            self._buffer.clear()


class _PartReader(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._part = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (size := self._part.readinto(buffer)) and (part := next(self._parts, None)) is not None:
            self._part = io.BytesIO(part)
        return size
