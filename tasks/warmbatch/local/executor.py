"""Dispatches a job's shards on one machine: the calling thread drives the engine, and others feed it in order."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from warmbatch.errors import safe_message
from warmbatch.jobs.chunks import ChunkLog, WorkerIdentity
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.jobs.runner.isolation import (
    ISOLATE_AFTER_ATTEMPTS,
    Attempt,
    attempt_token,
    read_attempts,
    record_attempt,
    withdraw_attempt,
)
from warmbatch.jobs.runner.open_shards import OpenShards
from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.jobs.runner.pinning import pin_job
from warmbatch.jobs.runner.shard_runner import PinnedJob, RowFault, RunnerContext, ShardRunner
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.result import RunningRows
from warmbatch_worker.worker import RequestStream, Worker

log = logging.getLogger(__name__)

WORKER_NAME = "local"


class ShardUpdate(NamedTuple):
    runner: tuple[int, int]  # The shard, and where its part starts.
    stored: Counters  # Since the last update.
    running: RunningRows


OnUpdate = Callable[[ShardUpdate], None]


def run_shards(
    store: Store,
    job: JobRecord,
    manifest: Manifest,
    shards: Iterable[int | ShardPart],
    worker: Worker,
    on_update: OnUpdate,
    name: str = WORKER_NAME,
) -> None:
    """Return when the shards are done or the worker is stopped. `on_update` is called from several threads.

    Each of `shards` is asked for only when the engine has room for it. A part that ends in a fault is left unfinished,
    since other copies may be running the rest of its shard.
    """
    profile = worker.profile
    context = RunnerContext(store, worker, WorkerIdentity(name, profile.device, profile.version))
    dispatcher = _Dispatcher(context, PinnedJob(job, manifest, pin_job(store, job, profile)), shards, on_update)
    thread = threading.Thread(target=dispatcher.run)
    thread.start()
    cause = None
    try:
        worker.serve()
    except Exception as error:
        if worker.is_healthy():  # If a harmless request fails too, the fault is the worker's and no row's.
            cause = safe_message(error)
        raise
    finally:
        context.shutdown_cause.set_result(cause)
        thread.join()
    if dispatcher.errors:
        raise dispatcher.errors[0]


class _Dispatcher:
    """Starts each shard when the engine has room for it, and again if it ended in a fault."""

    def __init__(
        self, context: RunnerContext, job: PinnedJob, shards: Iterable[int | ShardPart], on_update: OnUpdate
    ) -> None:
        self.context = context
        self.job = job
        self.on_update = on_update
        self.to_repeat: deque[int] = deque()
        self.errors: list[BaseException] = []
        self._shards = iter(shards)
        self._open_shards = OpenShards[_LocalShardTask](context.worker)

    def run(self) -> None:
        try:
            while (shard := self._next_shard()) is not None and not self.context.worker.is_stopping:
                self._start(shard)
        except BaseException as error:
            self.fail(error)
        self.context.worker.stop()
        self._open_shards.wait_until_idle()

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self.context.worker.stop()

    def _next_shard(self) -> int | ShardPart | None:
        self._open_shards.wait_for_room()
        if not self.to_repeat:
            if (shard := next(self._shards, None)) is not None:
                return shard
            self._open_shards.wait_until_idle()  # One of them may have to run again.
        return self.to_repeat.pop() if self.to_repeat else None

    def _start(self, shard: int | ShardPart) -> None:
        # A shard that has failed twice is not divided, so a part never runs in isolation.
        attempts = [] if isinstance(shard, ShardPart) else read_attempts(self.context.store, self.job.record.id, shard)
        if len(attempts) == ISOLATE_AFTER_ATTEMPTS:
            log.info(f"Shard {shard} has failed twice, so its rows now run in small groups, which is slower.")
        try:
            self._open_shards.start(_LocalShardTask(self, shard), attempts)
        except RuntimeError as error:
            raise WarmbatchError(f"Cannot open another shard ({error}); allow more threads and run again.") from error


class _LocalShardTask:
    """One run of a shard.

    On the fleet, another worker records a dead one's attempt when it finds the lease expired. Here nobody else is
    watching, so each attempt is stored before its rows run, and withdrawn once they have run without a fault.
    """

    def __init__(self, dispatcher: _Dispatcher, shard: int | ShardPart) -> None:
        self._dispatcher = dispatcher
        self._store = dispatcher.context.store
        self._job_id = dispatcher.job.record.id
        self._shard = shard.shard if isinstance(shard, ShardPart) else shard
        self._part = shard if isinstance(shard, ShardPart) else None
        self._token: str | None = None  # Of the attempt that is stored in advance.

    def run(self, stream: RequestStream | None, attempts: list[Attempt]) -> None:
        try:
            if not self._run_once(stream, attempts) and not self._part:
                self._dispatcher.to_repeat.append(self._shard)
        except BaseException as error:
            self._dispatcher.fail(error)

    def before_rows(self, attempt: Attempt) -> None:
        self._withdraw()
        self._token = self._new_token()
        record_attempt(self._store, self._job_id, self._shard, self._token, attempt)

    def accepts_results(self) -> bool:
        return True

    def after_results(self, stored: Counters, running: RunningRows, log: ChunkLog) -> bool:
        runner = (self._shard, self._part.start if self._part else 0)
        self._dispatcher.on_update(ShardUpdate(runner, stored, running))
        return True

    def _run_once(self, stream: RequestStream | None, attempts: list[Attempt]) -> bool:
        """Return whether it ended without a fault."""
        runner = ShardRunner(self._dispatcher.context, self._dispatcher.job, self._shard, self, self._part)
        try:
            runner.run(stream, attempts)
        except RowFault as fault:
            attempt = replace(runner.attempt, cause=str(fault))
            record_attempt(self._store, self._job_id, self._shard, self._new_token(), attempt)
            return False
        finally:
            self._withdraw()
        return True

    def _new_token(self) -> str:
        return attempt_token(self._part.division if self._part else None)

    def _withdraw(self) -> None:
        if self._token:
            withdraw_attempt(self._store, self._job_id, self._shard, self._token)
        self._token = None
