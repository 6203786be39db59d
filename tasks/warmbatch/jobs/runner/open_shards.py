"""Decides when a shard gets onto the engine: beside others as soon as there is room, or alone if it keeps failing."""

import threading
from typing import Generic, Protocol, TypeVar

from warmbatch.jobs.runner.isolation import ISOLATE_AFTER_ATTEMPTS, Attempt
from warmbatch_worker.worker import RequestStream, Worker

MAX_OPEN_SHARDS = 256  # Reached only by tiny shards, or when each shard has one very long answer left.


class RunnableShard(Protocol):
    def run(self, stream: RequestStream | None, attempts: list[Attempt]) -> None:
        """Call `ShardRunner.run` with these arguments, and deal with whatever comes of it."""


Task = TypeVar("Task", bound=RunnableShard)


class OpenShards(Generic[Task]):
    """The shards that one worker is running. A single thread starts them all."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._tasks: set[Task] = set()
        self._changed = threading.Condition()

    @property
    def tasks(self) -> set[Task]:
        return self._tasks.copy()

    def start(self, task: Task, attempts: list[Attempt]) -> bool:
        """Run the task on a thread of its own, or on this thread if it needs the engine to itself.

        Return False if the worker stopped before the task could begin.
        """
        if len(attempts) >= ISOLATE_AFTER_ATTEMPTS:
            self.wait_until_idle()
            self._tasks.add(task)
            self._run(task, None, attempts)
            return True
        if (stream := self._worker.open_stream()) is None:
            return False
        self._tasks.add(task)
        try:
            threading.Thread(target=self._run, args=(task, stream, attempts), daemon=True).start()
        except RuntimeError:  # The process may have no more threads.
            stream.close()
            self._remove(task)
            raise
        return True

    def wait_for_room(self) -> None:
        """Wait until another shard could start at once, or the worker stops."""
        self._worker.wait_for_room()
        with self._changed:
            self._changed.wait_for(lambda: len(self._tasks) < MAX_OPEN_SHARDS)

    def wait_until_idle(self, seconds: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks, seconds)

    def _run(self, task: Task, stream: RequestStream | None, attempts: list[Attempt]) -> None:
        try:
            task.run(stream, attempts)
        finally:
            self._remove(task)

    def _remove(self, task: Task) -> None:
        with self._changed:
            self._tasks.remove(task)
            self._changed.notify_all()
