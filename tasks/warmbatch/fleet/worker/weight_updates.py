"""Gives a worker the published weights that each job needs, between shards."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from warmbatch.errors import CorruptRecord, StoreError
from warmbatch.fleet.events import Outage, log_event, log_warning
from warmbatch.models import published_weights
from warmbatch.storage import keys
from warmbatch.storage.archives import restore_files
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.published import published_source
from warmbatch_worker.checkpoints.source import MODEL, SKELETON, Models, ModelSource
from warmbatch_worker.errors import Refused
from warmbatch_worker.worker import Worker

_POLL_SECONDS = 1.0

Swap = Callable[[Models], None]


class UnusableWeights(Refused):
    """The weights cannot be had, and the worker still has its old ones."""


class WeightUpdater:
    def __init__(self, store: Store, model: str, base: Models, worker: Worker, scratch_dir: str | None) -> None:
        self._store = store
        self._model = model
        self._base = base
        self._worker = worker
        self._scratch = tempfile.TemporaryDirectory(prefix="warmbatch-weights-", dir=scratch_dir)
        self._folder: Path | None = None  # It holds the weights in use, which may be mapped from it.
        self._refused: set[str] = set()
        self._version = None if base.main.kind == SKELETON else base.main.version
        self.on_failure: Callable[[str], None] = lambda _: None

    @property
    def base_version(self) -> str:
        return self._base.main.version

    def wait_for_weights(self) -> None:
        """Block until the worker has weights. Call it on the engine's thread, before the worker serves."""
        outage = Outage("The store")
        while True:
            try:
                if self.take_newest(self._worker.swap_weights):
                    return
                outage.end()
            except StoreError as error:
                outage.note(str(error))
            time.sleep(_POLL_SECONDS)

    def take_newest(self, swap: Swap) -> bool:
        """Take the newest weights that load, and return whether the worker now has any."""
        for version in self._newest_first():
            try:
                self.take(version, swap)
                return True
            except UnusableWeights:
                self._refused.add(version)
        return self._version is not None

    def take(self, version: str, swap: Swap) -> None:
        if version == self._version:
            return
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
        unused: Path | None = folder
        try:
            swap(self._base._replace(main=self._source(version, folder)))
            unused = self._folder
            self._folder = folder
            self._version = version
        except (Refused, CorruptRecord, OSError) as error:
            message = f"Cannot take the weights {version}: {error}"
            log_warning("weights_refused", message, version=version)
            self.on_failure(message)
            raise UnusableWeights(message) from error
        finally:
            if unused:
                shutil.rmtree(unused, ignore_errors=True)
        log_event("weights_taken", f"Serving {self._model} with the weights {version}.", version=version)

    def close(self) -> None:
        self._scratch.cleanup()

    def _newest_first(self) -> Iterator[str]:
        yield from (
            each.version
            for each in published_weights.published(self._store, self._model)
            if each.version not in self._refused
        )
        if self._base.main.kind != SKELETON:
            yield self.base_version

    def _source(self, version: str, folder: Path) -> ModelSource:
        base = self._base.main
        if version == base.version:
            return replace(base, kind=MODEL)
        if not restore_files(self._store, keys.weights(self._model, version), folder):
            raise Refused(f"{self._model} has none of that version; `warmbatch weights list` shows those that it has.")
        return published_source(base, version, folder)
