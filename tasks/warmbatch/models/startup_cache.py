"""Keeps FP8 measurements and compiled recipes in the store. It needs no Redis and compares no clocks."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from warmbatch.errors import StoreError
from warmbatch.storage import keys
from warmbatch.storage.archives import has_files, restore_files, save_files
from warmbatch.storage.store.base import Store

log = logging.getLogger(__name__)

SILENCE_SECONDS = 30.0  # A process that has sent no heartbeat for so long is taken for dead.
_HEARTBEATS = 10  # The number of heartbeats in that time.
_RELEASED = "released"


class StoreCache:
    """The worker's `StartupCache`, in the store."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def restore(self, key: str, folder: Path) -> bool:
        return restore_files(self._store, keys.cache(key), folder)

    def save(self, key: str, folder: Path) -> None:
        save_files(self._store, keys.cache(key), sorted(filter(Path.is_file, folder.iterdir())))

    def names(self, key: str) -> list[str]:
        return list(self._store.folders(keys.cache(key)))

    def delete(self, key: str) -> None:
        self._store.delete_all(keys.cache(key))

    def get_or_create(self, key: str, folder: Path, make: Callable[[Path], None]) -> None:
        """Restore the files, or claim the right to make them.

        Claims are numbered. Their holder adds a key at every heartbeat, and the others watch the last key.
        """
        claims = keys.cache(key) + "claims/"
        seen = None
        seen_at = 0.0
        while not self.restore(key, folder):
            last = max(self._store.list(claims), default=None)
            if last != seen:
                if seen is None:
                    log.info("Another process is calibrating; waiting for it.")
                seen = last
                seen_at = time.monotonic()
            if last is None or last.endswith(_RELEASED) or time.monotonic() - seen_at > SILENCE_SECONDS:
                number = int(last.removeprefix(claims)[:6]) + 1 if last else 0
                if self._store.create(f"{claims}{number:06}-{0:09}", []):
                    self._make(key, folder, f"{claims}{number:06}", make)
                    self._store.delete_all(claims)
                    continue
            time.sleep(SILENCE_SECONDS / _HEARTBEATS / 2)

    def _make(self, key: str, folder: Path, claim: str, make: Callable[[Path], None]) -> None:
        """Make the files in another folder, and save them.

        Only what is in the store may be used, since a process that was taken for dead may lose to the next one.
        """
        if not has_files(self._store, keys.cache(key)):  # The claims are cleared once it is there.
            with self._heartbeat(claim), tempfile.TemporaryDirectory(dir=folder) as draft:
                make(Path(draft))
                self.save(key, Path(draft))

    @contextmanager
    def _heartbeat(self, claim: str) -> Iterator[None]:
        finished = threading.Event()

        def beat() -> None:
            for number in count(1):
                if finished.wait(SILENCE_SECONDS / _HEARTBEATS):
                    return
                with suppress(StoreError):
                    self._store.create(f"{claim}-{number:09}", [])

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
            with suppress(StoreError):
                self._store.create(f"{claim}-{_RELEASED}", [])
