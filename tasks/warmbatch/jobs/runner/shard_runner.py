"""Runs one shard on a warm worker, in the same way on the fleet and on one machine.

It is safe to run a shard again, or twice at once, because its chunk log stores each row only once.
"""

import time
from concurrent.futures import Future
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from warmbatch.errors import StoreError, safe_message
from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog, WorkerIdentity
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.images import StoredImages
from warmbatch.jobs.progress.reports import ShardReport, file_report
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin
from warmbatch.jobs.runner.isolation import Attempt, isolation_groups
from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.jobs.runner.requests import ShardRequests
from warmbatch.jobs.shards import read_shard
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.result import RequestResult, RunningRows
from warmbatch_worker.worker import RequestStream, Worker

CHUNK_SECONDS = 2.0  # The most finished work that a crash can cost.


class RowFault(WarmbatchError):
    """Something went wrong while rows were on the engine, and one of them may be to blame."""


@dataclass
class RunnerContext:
    """What all the shard runners of one worker share."""

    store: Store
    worker: Worker
    identity: WorkerIdentity
    chunk_seconds: float = CHUNK_SECONDS
    # The dispatcher sets this once the worker stops: to the cause if the running rows may be to blame, or else to None.
    shutdown_cause: Future[str | None] = field(default_factory=Future)


@dataclass(frozen=True)
class PinnedJob:
    """A job whose shards this worker may run."""

    record: JobRecord
    manifest: Manifest
    pin: ModelPin


class ShardHooks(Protocol):
    """The part of running a shard that differs between the fleet and one machine."""

    def before_rows(self, attempt: Attempt) -> None:
        """Make sure that this attempt will be on record if the process dies before the next call."""

    def accepts_results(self) -> bool:
        """Return whether the job still wants results from this runner."""

    def after_results(self, stored: Counters, running: RunningRows, log: ChunkLog) -> bool:
        """Report what was just stored, which may be nothing, and what is running. Return whether to go on."""


class ShardRunner:
    def __init__(
        self, context: RunnerContext, job: PinnedJob, shard: int, hooks: ShardHooks, part: ShardPart | None = None
    ) -> None:
        """With a part, it runs only those of the shard's rows."""
        self._part = part
        self._context = context
        self._job = job
        self._shard = shard
        self._hooks = hooks
        self._row_count = job.manifest.shard_rows[shard]
        self._has_run_rows = False
        self.attempt = Attempt(context.identity.worker)  # What the dispatcher records if this run ends in a fault.

    def run(self, stream: RequestStream | None, attempts: list[Attempt]) -> ShardReport | None:
        """Run the rows that have no result yet. Return the shard's report, or None if rows are left.

        With a stream, which it closes, the rows run beside those of other shards. Without one, the engine must have
        nothing else, and they run in the small groups that the earlier attempts call for. It raises `RowFault` if a
        row may be at fault.
        """
        began = time.monotonic()
        store, job_id = self._context.store, self._job.record.id
        with closing(stream) if stream else nullcontext():
            log = ChunkLog(store, job_id, self._shard, self._context.identity)
            if stream:
                self._hooks.before_rows(self.attempt)
                self._run_rows(self._rows_left(log), stream, log)
            else:
                self._run_in_isolation(attempts, log)
        if len(log.rows) >= self._row_count:
            return file_report(store, job_id, self._shard, log, time.monotonic() - began)
        is_suspect = self._has_run_rows and self._context.worker.is_stopping
        if is_suspect and (cause := self._context.shutdown_cause.result()):
            raise RowFault(cause)
        return None

    def _rows_left(self, log: ChunkLog) -> list[Row]:
        store, job_id = self._context.store, self._job.record.id
        rows = self._part.read_rows(store, job_id) if self._part else read_shard(store, job_id, self._shard)
        return [row for row in rows if row.index not in log.rows]

    def _run_in_isolation(self, attempts: list[Attempt], log: ChunkLog) -> None:
        for group in isolation_groups(self._rows_left(log), attempts, log.counters.succeeded):
            if (stream := self._context.worker.open_stream()) is None:
                return
            with closing(stream):
                running = [row.index for row in group if not row.failure]
                self.attempt = replace(self.attempt, rows=running, succeeded=log.counters.succeeded)
                self._hooks.before_rows(self.attempt)
                if not self._run_rows(group, stream, log):
                    return

    def _run_rows(self, rows: list[Row], stream: RequestStream, log: ChunkLog) -> bool:
        """Store the rows' results as they come, and return whether to go on with other rows. It empties the list."""
        if not self._store({row.index: row.failure for row in rows if row.failure}, stream, log):
            return False
        self._has_run_rows = True
        today = self._job.pin.template_time
        images = StoredImages(self._context.store, self._job.record, rows)
        requests = ShardRequests(self._job.record, partial(stream.fits, today=today), images)
        try:
            stream.submit(requests.of(rows), today)
            rows.clear()  # One long answer should not keep a whole shard in memory.
            images.clear()
            while not stream.done:
                is_last_round = stream.stopped
                results = requests.row_results(stream.collect(self._context.chunk_seconds))
                if not self._store(results, stream, log):
                    return False
                if stream.error:
                    raise stream.error
                if is_last_round:
                    break
        except StoreError:
            raise
        except BaseException as error:  # A panic in the tokenizer's Rust code is no `Exception`.
            raise RowFault(safe_message(error)) from error
        return not self._context.worker.is_stopping

    def _store(self, results: dict[int, RequestResult], stream: RequestStream, log: ChunkLog) -> bool:
        """Store the results if they are still wanted, and return whether more are."""
        if not self._hooks.accepts_results():
            return False
        wants_more = self._hooks.after_results(log.append(results, stream.collected_seconds), stream.running, log)
        return wants_more and len(log.rows) < self._row_count
