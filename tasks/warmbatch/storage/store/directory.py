"""A store in a directory. A key is a file, written under another name and then linked, which fails if it exists.

A directory that we make is private. One that exists decides by its own mode and group who can use what we put in it.
"""

import os
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from warmbatch.errors import StoreError
from warmbatch.storage.files.local import explain, sync_folder
from warmbatch.storage.files.private import create_with_mode, ignore_in_git, make_private_folder
from warmbatch_worker.options import option_name

DEFAULT_STORE = ".warmbatch"
_DRAFTS = ".drafts"
_ABANDONED_SECONDS = 24 * 3600


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def get(self, key: str) -> BinaryIO | None:
        with self._as_store_errors("read", key), suppress(FileNotFoundError):
            return (self.root / key).open("rb")
        return None

    def create(self, key: str, content: Iterable[bytes]) -> bool:
        path = self.root / key
        draft = self.root / _DRAFTS / uuid.uuid4().hex
        with self._as_store_errors("write", key):
            if not draft.parent.is_dir():
                self._set_up()
            self._make_folder(path.parent)
            try:
                mode = self.root.stat().st_mode & 0o666
                with create_with_mode(draft, mode) as file:
                    self._share_with_group(draft)
                    file.writelines(content)
                    file.flush()
                    os.fsync(file.fileno())
                self._link(draft, path)
            except FileExistsError:
                return False
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(path.parent)
        return True

    def list(self, prefix: str) -> Iterator[str]:
        for name in self._names(prefix):
            if name.endswith("/"):
                yield from self.list(prefix + name)
            else:
                yield prefix + name

    def names(self, prefix: str, after: str = "", at_once: int = 1000) -> Iterator[str]:
        return (name for name in self._names(prefix) if name > after)

    def folders(self, prefix: str) -> Iterator[str]:
        return (name[:-1] for name in self._names(prefix) if name.endswith("/"))

    def size(self, prefix: str) -> int:
        total = 0
        for key in self.list(prefix):
            with self._as_store_errors("read", key), suppress(FileNotFoundError):
                total += (self.root / key).stat().st_size
        return total

    def delete(self, key: str) -> None:
        with self._as_store_errors("delete", key):
            (self.root / key).unlink(missing_ok=True)

    def delete_all(self, prefix: str) -> None:
        for name in self._names(prefix):
            if name.endswith("/"):
                self.delete_all(prefix + name)
            else:
                self.delete(prefix + name)
        self.remove_if_empty(prefix)

    def remove_if_empty(self, prefix: str) -> None:
        with suppress(OSError):
            (self.root / prefix).rmdir()

    def prepare(self) -> None:
        """Keep the default store out of git, and remove the drafts of writers that were killed."""
        if self.root.name == DEFAULT_STORE:
            with suppress(OSError):  # It is not there yet, or is read-only.
                ignore_in_git(self.root)
        for draft in (self.root / _DRAFTS).glob("*"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    draft.unlink()

    def _names(self, prefix: str) -> Iterator[str]:
        """Return the sorted names in a folder. A folder's name ends in a slash, so it sorts as in a bucket."""
        with (
            self._as_store_errors("list", prefix),
            suppress(FileNotFoundError),
            os.scandir(self.root / prefix) as entries,
        ):
            visible = (entry for entry in entries if not entry.name.startswith("."))
            return iter(sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in visible))
        return iter(())

    @contextmanager
    def _as_store_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot {action} {self.root / key}: {explain(error, option_name('store'))}.") from error

    def _set_up(self) -> None:
        make_private_folder(self.root)
        sync_folder(self.root.parent)
        if not any(self.root.iterdir()):  # Else the folder has other uses too.
            ignore_in_git(self.root)
        self._make_folder(self.root / _DRAFTS)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            folder.mkdir(self.root.stat().st_mode & 0o777, exist_ok=True)
            self._share_with_group(folder)
            sync_folder(folder.parent)

    def _share_with_group(self, path: Path) -> None:
        """If the root's group may write to it, give that group the same rights here, whatever this user's umask."""
        root = self.root.stat()
        if root.st_mode & stat.S_IWGRP:
            with suppress(OSError):  # This user is not in the group.
                os.chown(path, -1, root.st_gid)
                rights = stat.S_IRWXG | stat.S_ISGID if path.is_dir() else stat.S_IRGRP | stat.S_IWGRP
                path.chmod(path.stat().st_mode | root.st_mode & rights)

    def _link(self, draft: Path, path: Path) -> None:
        try:
            os.link(draft, path)
        except FileNotFoundError:  # `delete_all` has just taken the folder.
            self._make_folder(path.parent)
            os.link(draft, path)
