"""One shard on one worker, from taking its lease to giving it up."""

import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace
from redis import RedisError

from warmbatch.fleet.events import event, safe_message, trouble
from warmbatch.fleet.metrics import WorkerMetrics
from warmbatch.fleet.redis.leases import Lease
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.formats.row import Row
from warmbatch.jobs import flags
from warmbatch.jobs.chunks import ChunkLog, WorkerIdentity
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.progress.reports import ShardReport, file_report, report_so_far
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin
from warmbatch.jobs.runner.isolation import Attempt, careful_groups, record_attempt
from warmbatch.jobs.runner.shard_runner import answer, rows_left
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord, StoreError
from warmbatch_worker.result import Result
from warmbatch_worker.worker import Feed, Worker

_ASK_SECONDS = 30.0  # A change of plan normally breaks the lease, but that takes Redis.
_REST_SECONDS = 5.0


@dataclass
class WorkerContext:
    """What a worker's tasks share."""

    store: Store
    board: StateCache
    worker: Worker
    maker: WorkerIdentity
    metrics: WorkerMetrics
    # Set when the worker is leaving: to the cause, if the rows that were running may be to blame.
    departure: Future[str | None]
    rows: int = 0
    last_failure: str | None = None  # Until the next heartbeat passes it on.
    rests_until: float = 0.0


class ShardTask:
    def __init__(
        self, site: WorkerContext, job: JobRecord, manifest: Manifest, pin: ModelPin, shard: int, lease: Lease
    ) -> None:
        self._site, self._store, self._lease = site, site.store, lease
        self._job, self._pin, self._shard, self._size = job, pin, shard, manifest.shard_rows[shard]
        self._where = {"job": job.id, "shard": shard}
        self._attempt = Attempt(site.maker.worker)  # What to record if it ends badly.
        self._asked_at = time.monotonic()
        self._excused = False
        self._closing = threading.Lock()

    def run(self, feed: Feed | None, attempts: list[Attempt]) -> None:
        """On the feed, among other shards; or without one, with care, on an engine that has nothing else."""
        began, outcome, cause = time.monotonic(), "handed_back", None
        event("shard_started", f"Job {self._job.id}, shard {self._shard}: started.", careful=not feed, **self._where)
        try:
            log = ChunkLog(self._store, self._job.id, self._shard, self._site.maker)
            if feed:
                self._generate(log, feed)
            else:
                self._generate_with_care(log, attempts)
            if len(log.rows) >= self._size:
                self._post(file_report(self._store, self._job.id, self._shard, log, time.monotonic() - began))
                outcome = "finished"
        except _WorkerStopped:
            cause = self._site.departure.result()
        except StoreError as error:
            store_failed(self._site, self._job.id, error)
        except BaseException as error:  # A panic in the tokenizer's Rust code is no `Exception`.
            cause = self._site.last_failure = safe_message(error)
        if feed:
            feed.close()
        self.close(cause, outcome)

    def close(self, cause: str | None, outcome: str = "handed_back") -> None:
        """With a cause, it counts as an attempt. Only the first call does anything."""
        if not self._closing.acquire(blocking=False):
            return
        outcome = "failed" if cause else outcome
        with suppress(StoreError):
            if cause:
                self._record(replace(self._attempt, cause=cause))
        self._lease.release()
        with suppress(RedisError):
            self._site.board.nudge()
        self._site.metrics.shards.labels(outcome).inc()
        message = f"Job {self._job.id}, shard {self._shard}: {outcome.replace('_', ' ')}. {cause or ''}".rstrip()
        (trouble if cause else event)(f"shard_{outcome}", message, **self._where)
        with suppress(StoreError):
            self._excuse_if_cut_off()
            purge_if_deleted(self._store, self._job.id)

    def _generate(self, log: ChunkLog, feed: Feed, rows: list[Row] | None = None) -> bool:
        """Returns whether to go on."""
        for results in answer(rows or rows_left(self._store, self._job, self._shard, log), self._job, self._pin, feed):
            if not self._keep(log, results):
                return False
        if self._site.worker.is_stopping:
            raise _WorkerStopped
        return True

    def _generate_with_care(self, log: ChunkLog, attempts: list[Attempt]) -> None:
        rows = rows_left(self._store, self._job, self._shard, log)
        for group in careful_groups(rows, attempts, log.totals.succeeded):
            self._announce([row.index for row in group if row.request], log.totals.succeeded)
            if (feed := self._site.worker.open_feed()) is None:
                return
            with closing(feed):
                if not self._generate(log, feed, group):
                    return

    def _announce(self, rows: list[int], succeeded: int) -> None:
        """Whoever finds the lease expired will know what was running."""
        self._attempt = replace(self._attempt, rows=rows, succeeded=succeeded)
        self._lease.note = msgspec.json.encode(self._attempt)
        with suppress(RedisError):
            self._lease.hold()

    def _keep(self, log: ChunkLog, results: dict[int, Result]) -> bool:
        """Store the results if they are still wanted. Returns whether more are."""
        with suppress(RedisError):
            if not self._lease.hold():
                return False
        wanted = {flags.OPEN}
        if self._lease.had_gap or time.monotonic() - self._asked_at > _ASK_SECONDS:
            self._lease.had_gap, self._asked_at = False, time.monotonic()
            wanted = flags.of_job(self._store, self._job.id)
        if not flags.takes_results(wanted):
            return False
        self._excuse_if_cut_off()
        if results:
            stored = log.append(results)
            self._site.metrics.count(stored)
            self._site.rows += stored.rows
            if len(log.rows) >= self._size:
                return False
            self._post(report_so_far(log))
        return flags.may_run(wanted)

    def _post(self, report: ShardReport) -> None:
        with suppress(RedisError):
            self._site.board.post_news(self._job.id, self._shard, report)

    def _excuse_if_cut_off(self) -> None:
        if self._lease.was_cut_off and not self._excused:
            self._excused = True
            self._record(Attempt(self._site.maker.worker, "Redis could not be reached", excused=True))

    def _record(self, attempt: Attempt) -> None:
        record_attempt(self._store, self._job.id, self._shard, self._lease.token, attempt)


class _WorkerStopped(Exception):
    pass


def store_failed(site: WorkerContext, job_id: str, error: StoreError) -> None:
    """A damaged record fails its job. Anything else may be the job's trouble or this worker's, so both step back."""
    with suppress(StoreError):
        if isinstance(error, CorruptRecord):
            fail_job(site, job_id, str(error))
            return
    trouble("store_failed", str(error), job=job_id)
    step_back(site, job_id, str(error))


def fail_job(site: WorkerContext, job_id: str, cause: str) -> None:
    if flags.takes_results(flags.of_job(site.store, job_id)):  # Else the job is just being deleted.
        flags.request_stop(site.store, job_id, flags.StopReason("failed", cause))
        with suppress(RedisError):
            site.board.ring()


def step_back(site: WorkerContext, job_id: str, cause: str) -> None:
    site.last_failure = cause
    with suppress(RedisError):
        site.board.post_setback(job_id, cause)
    site.rests_until = time.monotonic() + _REST_SECONDS
