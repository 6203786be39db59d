"""The worker of a local job, in this process."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.local.executor import WORKER_NAME, OnUpdate, run_shards
from warmbatch.models.resolve import warm_up
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.worker import Worker


@dataclass(frozen=True)
class Assignment:
    """The shards that a worker is to run, and how many tokens it may spend on them."""

    job: JobRecord
    manifest: Manifest
    shards: list[int]
    tokens: float


@dataclass(frozen=True)
class WorkerReport:
    """The state of a worker after an assignment."""

    profile: WorkerProfile
    memory: DeviceMemory
    padded_share: float | None
    is_out_of_tokens: bool


class LocalWorker(Protocol):
    """A worker on this machine. It stays warm from one job to the next."""

    @property
    def is_warm(self) -> bool: ...

    def load(self, models: Models, later: list[Models]) -> None:
        """Get ready for an assignment with these weights. A first start also checks those that will follow."""

    def run(self, store: Store, assignment: Assignment, on_update: OnUpdate) -> WorkerReport:
        """Return when the shards are done, the tokens are spent or `stop` was called.

        Copies may also leave a shard that they had divided, and then there is one more attempt on record for it.
        """

    def stop(self) -> None:
        """Make `run` store what has finished and return. It is safe in a signal handler."""

    def close(self) -> None:
        """Let go of the model."""


class InProcessWorker:
    def __init__(self, settings: WorkerSettings, cache: Store, on_lost: OnLost, *, always_check: bool = False) -> None:
        self._settings = settings
        self._cache = cache
        self._on_lost = on_lost
        self._always_check = always_check
        self._worker: Worker | None = None
        self._models: Models | None = None

    @property
    def is_warm(self) -> bool:
        return self._worker is not None

    def load(self, models: Models, later: list[Models]) -> None:
        if self._worker is None:
            self._worker = warm_up(models, self._settings, self._cache, self._on_lost, always_check=self._always_check)
            for each in later:  # Now, and not hours later.
                self._worker.swapper.check(each)
        else:
            self._worker.restart()
            if models != self._models:
                self._worker.swap_weights(models)
        self._models = models

    def run(self, store: Store, assignment: Assignment, on_update: OnUpdate) -> WorkerReport:
        return self.run_as_given(store, assignment, assignment.shards, on_update, WORKER_NAME)

    def run_as_given(
        self, store: Store, assignment: Assignment, shards: Iterable[int | ShardPart], on_update: OnUpdate, name: str
    ) -> WorkerReport:
        """Run as much of the assignment as `shards` yields, and store the results under that worker's name."""
        worker = self._worker
        assert worker
        worker.tokens_left = assignment.tokens
        run_shards(store, assignment.job, assignment.manifest, shards, worker, on_update, name)
        return WorkerReport(
            profile=worker.profile,
            memory=worker.memory(),
            padded_share=worker.padded_share(),
            is_out_of_tokens=worker.tokens_left <= 0,
        )

    def stop(self) -> None:
        if self._worker:
            self._worker.stop()

    def close(self) -> None:
        self._worker = None
