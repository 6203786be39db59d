"""Keeps Gaudi's compiled graphs, which Intel calls recipes, in the start-up cache.

Each recipe is saved soon after it is compiled, so a pod that is restarted during its warm-up does not begin again.

The bridge keeps a recipe as `NAME.recipe` and `NAME.metadata`. It locks the metadata while it reads or writes either,
and fills it last. It takes metadata without a recipe for a graph that does nothing, so the two never travel apart.
"""

import fcntl
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import WarmbatchError, WrongAnswers
from warmbatch_worker.startup_cache import StartupCache, cache_key

log = logging.getLogger(__name__)

_SAVE_SECONDS = 10.0
_TRANSFERS = 16  # A model has thousands of small recipes.


def recipes_key(resolved: ResolvedConfig, variant: str, card: str, mode: str) -> str:
    """Return the key that workers share if they compile the same graphs."""
    packages = ["habana-torch-plugin", "torch", "transformers", "warmbatch"]
    if resolved.engine == "padded":
        packages.append("optimum-habana")
    return cache_key(
        "recipes",
        model=[resolved.models.main.version, resolved.engine, resolved.dtype, resolved.loader, variant],
        shaping=replace(
            resolved.settings,
            fp8=None,
            scratch_dir=None,
            threads=None,
            separate_copies=1,
            device="hpu",
            engine="auto",
            task="auto",
        ),
        versions=[version(name) for name in packages],
        card=card,
        mode=mode,
    )


class RecipeCache:
    """Copies recipes between the bridge's folder, which all ranks share, and the entries below a key of the cache."""

    def __init__(self, cache: StartupCache, key: str, folder: Path, scratch: Path) -> None:
        self._cache = cache
        self._key = key
        self._folder = folder
        self._scratch = scratch
        self._stored: set[str] = set()

    @contextmanager
    def kept(self, interval: float = _SAVE_SECONDS) -> Iterator[None]:
        """Restore the stored recipes, and save new ones until the context ends. A failed self-check discards all."""
        self._restore()
        try:
            with self._saving(interval):
                yield
        except WrongAnswers:
            self._discard()
            raise

    def _restore(self) -> None:
        """Give the bridge the stored recipes. Whatever cannot be read is compiled again."""
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with ThreadPoolExecutor(_TRANSFERS) as pool:
                list(pool.map(self._restore_one, self._cache.names(self._key)))
        except (WarmbatchError, OSError) as error:
            log.warning(f"Some recipes will be compiled afresh: {error}")
        if self._stored:
            log.info(f"Restored {len(self._stored):,} compiled recipes from the store.")

    @contextmanager
    def _saving(self, interval: float) -> Iterator[None]:
        """Save new recipes in the background, and the last ones at the end, even if the start-up fails."""
        ended = threading.Event()

        def save_until_ended() -> None:
            while not ended.wait(interval):
                with suppress(WarmbatchError, OSError):  # The next round tries again.
                    self._save_new()

        saver = threading.Thread(target=save_until_ended, name="recipes", daemon=True)
        saver.start()
        try:
            yield
        finally:
            ended.set()
            saver.join()
            try:
                self._save_new()
            except (WarmbatchError, OSError) as error:
                log.warning(f"The next worker will have to compile too: {error}")

    def _discard(self) -> None:
        """Delete the stored recipes. One of them may be what is wrong, and every later start would restore it."""
        try:
            self._cache.delete(self._key)
        except (WarmbatchError, OSError) as error:
            log.warning(f"The stored recipes may be wrong; delete cache/{self._key}/ in the store: {error}")

    def _restore_one(self, name: str) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as place:
            if not self._cache.restore(f"{self._key}/{name}", Path(place)):
                return  # Its writer died, or has not finished.
            recipe, metadata = _files_of(Path(place), name)
            with _files_of(self._folder, name)[1].open("ab") as own_metadata:
                fcntl.flock(own_metadata, fcntl.LOCK_EX)
                if not own_metadata.seek(0, os.SEEK_END):
                    shutil.move(recipe, self._folder / recipe.name)
                    own_metadata.write(metadata.read_bytes())
        self._stored.add(name)

    def _save_new(self) -> None:
        names = {path.stem for path in self._folder.glob("*.metadata")} - self._stored
        with ThreadPoolExecutor(_TRANSFERS) as pool:
            list(pool.map(self._save_one, names))

    def _save_one(self, name: str) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as place:
            if self._copy_if_whole(name, Path(place)):
                self._cache.save(f"{self._key}/{name}", Path(place))
                self._stored.add(name)

    def _copy_if_whole(self, name: str, target: Path) -> bool:
        """Copy a recipe's files, so that the bridge never waits for an upload. Return whether they were whole."""
        recipe, metadata = _files_of(self._folder, name)
        try:
            with metadata.open("rb") as locked:
                fcntl.flock(locked, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if not (content := locked.read()):
                    return False
                shutil.copyfile(recipe, target / recipe.name)
        except (BlockingIOError, FileNotFoundError):  # The bridge is using it, or has evicted it.
            return False
        (target / metadata.name).write_bytes(content)
        return True


def _files_of(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.recipe", folder / f"{name}.metadata"
