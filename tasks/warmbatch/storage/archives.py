"""Files of any size in a store: a tar file in parts, and an index of those that is written last."""

import io
import secrets
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import CorruptRecord

_PART_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20
_INDEX = "index"  # A line for each part: its name, which ends in its digest.


def has_files(store: Store, place: str) -> bool:
    return fetch(store, place + _INDEX) is not None


def save_files(store: Store, place: str, paths: Iterable[Path]) -> None:
    """The first to finish stands."""
    if has_files(store, place):
        return
    parts = _PartWriter(store, place)
    with tarfile.open(fileobj=parts, mode="w|", bufsize=_BLOCK_BYTES, dereference=True) as files:
        for path in paths:
            files.add(path, path.name)
    parts.end_part()
    if not store.create(place + _INDEX, (f"{name}\n".encode() for name in parts.names)):
        store.delete_all(place + parts.folder)


def restore_files(store: Store, place: str, folder: Path) -> bool:
    if (index := fetch(store, place + _INDEX)) is None:
        return False
    parts = (_checked_part(store, place, name) for name in index.decode(errors="replace").split())
    with tarfile.open(fileobj=_PartReader(parts), mode="r|", bufsize=_BLOCK_BYTES) as files:
        for member in files:
            if (content := files.extractfile(member)) and member.isfile():
                with content, (folder / Path(member.name).name).open("wb") as file:
                    shutil.copyfileobj(content, file, _BLOCK_BYTES)
    return True


def _checked_part(store: Store, place: str, name: str) -> bytes:
    part = fetch(store, place + name)
    if part is None or not name.endswith(xxhash.xxh3_128_hexdigest(part)):
        raise CorruptRecord(f"{place} in {store} is damaged; delete it, so that it can be made again.")
    return part


class _PartWriter(io.RawIOBase):
    def __init__(self, store: Store, place: str) -> None:
        self._store, self._place, self._waiting = store, place, bytearray()
        self.folder, self.names = f"parts-{secrets.token_hex(8)}/", list[str]()

    def write(self, data: Any) -> int:
        self._waiting += data
        if len(self._waiting) >= _PART_BYTES:
            self.end_part()
        return len(data)

    def end_part(self) -> None:
        if part := bytes(self._waiting):
            self.names.append(f"{self.folder}{len(self.names):05}-{xxhash.xxh3_128_hexdigest(part)}")
            self._store.create(self._place + self.names[-1], [part])
            self._waiting.clear()


class _PartReader(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts, self._part = parts, io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        while not (size := self._part.readinto(buffer)) and (part := next(self._parts, None)) is not None:
            self._part = io.BytesIO(part)
        return size
