"""A store in a directory. A key is a file, written under another name and then linked, which fails if it exists."""

import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from warmbatch.files.local import explain, sync_folder
from warmbatch_worker.errors import StoreError

_DRAFTS = ".drafts"
_ABANDONED_SECONDS = 24 * 3600


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def get(self, key: str) -> BinaryIO | None:
        with self._explained("read", key), suppress(FileNotFoundError):
            return (self.root / key).open("rb")
        return None

    def create(self, key: str, content: Iterable[bytes]) -> bool:
        path, draft = self.root / key, self.root / _DRAFTS / uuid.uuid4().hex
        with self._explained("write", key):
            _make_folder(draft.parent)
            _make_folder(path.parent)
            try:
                with draft.open("wb") as file:
                    file.writelines(content)
                    file.flush()
                    os.fsync(file.fileno())
                _link(draft, path)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)
        return True

    def list(self, prefix: str) -> Iterator[str]:
        for name in self._names(prefix):
            yield from self.list(prefix + name) if name.endswith("/") else [prefix + name]

    def names(self, prefix: str, after: str = "", at_once: int = 1000) -> Iterator[str]:
        return (name for name in self._names(prefix) if name > after)

    def folders(self, prefix: str) -> Iterator[str]:
        return (name[:-1] for name in self._names(prefix) if name.endswith("/"))

    def delete(self, key: str) -> None:
        with self._explained("delete", key):
            (self.root / key).unlink(missing_ok=True)

    def delete_all(self, prefix: str) -> None:
        for name in self._names(prefix):
            (self.delete_all if name.endswith("/") else self.delete)(prefix + name)
        with suppress(OSError):
            (self.root / prefix).rmdir()

    def prepare(self) -> None:
        """Remove the drafts of writers that were killed."""
        for draft in (self.root / _DRAFTS).glob("*"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    draft.unlink()

    def _names(self, prefix: str) -> Iterator[str]:
        """Folders end in a slash, which makes them sort as in a bucket."""
        with self._explained("list", prefix), suppress(FileNotFoundError), os.scandir(self.root / prefix) as entries:
            return iter(sorted(entry.name + "/" * entry.is_dir() for entry in entries if entry.name[0] != "."))
        return iter(())

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot {action} {self.root / key}: {explain(error, '--store')}.") from error


def _link(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)
    except FileNotFoundError:  # `delete_all` has just taken the folder.
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(draft, path)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)
