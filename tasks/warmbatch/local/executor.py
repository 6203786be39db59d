"""Dispatch on one machine: this thread drives the engine, and others feed it shards in order."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.runner.isolation import Attempt, careful_groups
from warmbatch.jobs.runner.pinning import pin_job
from warmbatch.jobs.runner.shard_runner import MOST_OPEN_SHARDS, answer, rows_left
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import NotFinite, OutOfMemory, WarmbatchError
from warmbatch_worker.worker import Feed, Worker

_ROW_FAULTS = (OutOfMemory, NotFinite)  # One row can cause these for all that run beside it.


def run_locally(
    store: Store, job: JobRecord, shards: list[int], worker: Worker, on_stored: Callable[[Counters], None]
) -> None:
    """Return when the shards are done or the worker is stopped. `on_stored` is called from several threads."""
    dispatcher = _Dispatcher(store, job, worker, on_stored)
    thread = threading.Thread(target=dispatcher.run, args=[shards])
    thread.start()
    try:
        worker.serve(survives_nan=True)
    finally:
        thread.join()
    if dispatcher.errors:
        raise dispatcher.errors[0]


class _Dispatcher:
    def __init__(self, store: Store, job: JobRecord, worker: Worker, on_stored: Callable[[Counters], None]) -> None:
        self._store, self._job, self._worker, self._on_stored = store, job, worker, on_stored
        self._pin = pin_job(store, job, worker.profile)
        self._suspects: list[int] = []  # The shards that were on the engine at a fault.
        self.errors: list[BaseException] = []

    def run(self, shards: list[int]) -> None:
        waiting = deque(shards)
        try:
            while waiting and not self._worker.is_stopping:
                self._run_together(waiting)
                while self._suspects:
                    self._run_with_care(self._suspects.pop())
        except BaseException as error:
            self.errors.append(error)
        finally:
            self._worker.stop()

    def _run_together(self, waiting: deque[int]) -> None:
        """Open shards as the engine has room, until there is a fault. Return when those have ended."""
        try:
            with ThreadPoolExecutor(MOST_OPEN_SHARDS) as pool:
                while waiting and not self._suspects and (feed := self._worker.open_feed()):
                    pool.submit(self._run_shard, waiting.popleft(), feed)
        except RuntimeError as error:
            raise WarmbatchError(f"Cannot open another shard ({error}); allow more threads and run again.") from error

    def _run_shard(self, shard: int, feed: Feed) -> None:
        try:
            with closing(feed):
                log = ChunkLog(self._store, self._job.id, shard)
                for results in answer(rows_left(self._store, self._job, shard, log), self._job, self._pin, feed):
                    self._on_stored(log.append(results))
        except _ROW_FAULTS:
            self._suspects.append(shard)
        except BaseException as error:  # A panic in the tokenizer's Rust code is no `Exception`.
            self.errors.append(error)
            self._worker.stop()

    def _run_with_care(self, shard: int) -> None:
        """Run the shard's rows in small groups on an empty engine, as the fleet does, to find those at fault."""
        log = ChunkLog(self._store, self._job.id, shard)
        attempts: list[Attempt] = []
        while not self._worker.is_stopping and (rows := rows_left(self._store, self._job, shard, log)):
            for group in careful_groups(rows, attempts, log.totals.succeeded):
                if attempt := self._run_group(group, log):
                    attempts.append(attempt)
                    break

    def _run_group(self, rows: list[Row], log: ChunkLog) -> Attempt | None:
        """Return the attempt if it ended in a fault."""
        if (feed := self._worker.open_feed()) is None:
            return None
        succeeded = log.totals.succeeded
        try:
            with closing(feed):
                for results in answer(rows, self._job, self._pin, feed):
                    self._on_stored(log.append(results))
        except _ROW_FAULTS as fault:
            running = [row.index for row in rows if row.request]
            return Attempt(worker="local", cause=str(fault), rows=running, succeeded=succeeded)
        return None
