"""The worker of a local job, in a child process that can be started again when a row kills it."""

from collections.abc import Iterable
from typing import Any

from warmbatch.local.executor import WORKER_NAME, OnUpdate
from warmbatch.local.workers.worker import Assignment, WorkerReport
from warmbatch.local.workers.worker_process import WorkerProcess
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings


class SubprocessWorker:
    def __init__(self, settings: WorkerSettings, cache: Store, *, always_check: bool = False) -> None:
        self._settings = settings
        self._cache = cache
        self._always_check = always_check
        self._process: WorkerProcess | None = None

    @property
    def is_warm(self) -> bool:
        return self._process is not None and self._process.is_alive

    def load(self, models: Models, later: list[Models]) -> None:
        if not self.is_warm:
            self.close()
            self._process = WorkerProcess("The worker's process", {})
            self._process.send(self._settings, str(self._cache), self._always_check)
        self._call(("load", models, later))

    def run(self, store: Store, assignment: Assignment, on_update: OnUpdate) -> WorkerReport:
        report: WorkerReport = self._call(("run", str(store), assignment, WORKER_NAME), assignment.shards, on_update)
        return report

    def stop(self) -> None:
        if self._process:
            self._process.stop()

    def close(self) -> None:
        if self._process:
            self._process.close()

    def _call(
        self, message: tuple[object, ...], shards: Iterable[int] = (), on_update: OnUpdate = lambda _: None
    ) -> Any:
        """Send a call, pass on what the child reports meanwhile, and return or raise what the call did."""
        assert self._process
        waiting = iter(shards)
        self._process.send(*message)
        try:
            while not self._process.receive(waiting, on_update):
                pass
        except KeyboardInterrupt:  # The child's next messages would be taken for those of the next call.
            self.close()
            raise
        return self._process.returned
