"""One shard on a worker of the fleet, from taking its lease to giving it up."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import CorruptRecord, StoreError, safe_message
from warmbatch.fleet.events import log_event, log_warning
from warmbatch.fleet.metrics import WorkerMetrics
from warmbatch.fleet.redis.leases import Lease
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.progress.reports import ShardReport, report_so_far
from warmbatch.jobs.runner.isolation import Attempt, record_attempt
from warmbatch.jobs.runner.shard_runner import PinnedJob, RunnerContext, ShardRunner
from warmbatch_worker.result import RunningRows
from warmbatch_worker.worker import RequestStream

_READ_FLAGS_SECONDS = 30.0  # Pausing or stopping a job normally revokes its leases, but that takes Redis.
_BACK_OFF_SECONDS = 5.0


@dataclass(kw_only=True)
class WorkerContext(RunnerContext):
    """What the tasks of one worker on the fleet share."""

    cache: StateCache
    metrics: WorkerMetrics
    rows: int = 0
    last_failure: str | None = None  # It stays here until the next heartbeat posts it.
    back_off_until: float = 0.0


class ShardTask:
    """Runs a shard under a lease, and reports its progress to Redis."""

    def __init__(self, context: WorkerContext, job: PinnedJob, shard: int, lease: Lease) -> None:
        self._context = context
        self._store = context.store
        self._job_id = job.record.id
        self._shard = shard
        self._row_count = job.manifest.shard_rows[shard]
        self._lease = lease
        self._runner = ShardRunner(context, job, shard, self)
        self._log_fields = {"job": self._job_id, "shard": shard}
        self._flags = {flags.OPEN}
        self._flags_read_at = time.monotonic()
        self._is_excused = False
        self._closing = threading.Lock()

    def run(self, stream: RequestStream | None, attempts: list[Attempt]) -> None:
        message = f"Job {self._job_id}, shard {self._shard}: started."
        log_event("shard_started", message, careful=not stream, **self._log_fields)
        outcome = "handed_back"
        cause = None
        try:
            if report := self._runner.run(stream, attempts):
                self._post(report)
                outcome = "finished"
        except StoreError as error:
            store_failed(self._context, self._job_id, error)
        except BaseException as error:
            cause = self._context.last_failure = safe_message(error)
        self.close(cause, outcome)

    def close(self, cause: str | None, outcome: str = "handed_back") -> None:
        """Give up the lease. With a cause, the run counts as a failed attempt. Only the first call does anything."""
        if not self._closing.acquire(blocking=False):
            return
        outcome = "failed" if cause else outcome
        with suppress(StoreError):
            if cause:
                self._record(replace(self._runner.attempt, cause=cause))
        self._lease.release()
        with suppress(RedisError):
            self._context.cache.wake_controller()
        self._context.metrics.shards.labels(outcome).inc()
        message = f"Job {self._job_id}, shard {self._shard}: {outcome.replace('_', ' ')}. {cause or ''}".rstrip()
        log = log_warning if cause else log_event
        log(f"shard_{outcome}", message, **self._log_fields)
        with suppress(StoreError):
            self._excuse_if_cut_off()
            purge_if_deleted(self._store, self._job_id)

    def before_rows(self, attempt: Attempt) -> None:
        """Put the attempt into the lease, so that whoever finds it expired will know what was running."""
        self._lease.note = msgspec.json.encode(attempt)
        with suppress(RedisError):
            self._lease.hold()

    def accepts_results(self) -> bool:
        with suppress(RedisError):
            if not self._lease.hold():
                return False
        if self._lease.had_gap or time.monotonic() - self._flags_read_at > _READ_FLAGS_SECONDS:
            self._lease.had_gap = False
            self._flags_read_at = time.monotonic()
            self._flags = flags.of_job(self._store, self._job_id)
        if not flags.takes_results(self._flags):
            return False
        self._excuse_if_cut_off()
        return True

    def after_results(self, stored: Counters, running: RunningRows, log: ChunkLog) -> bool:
        if stored.rows:
            self._context.metrics.count(stored)
            self._context.rows += stored.rows
        if (stored.rows or running.rows) and len(log.rows) < self._row_count:
            self._post(replace(report_so_far(log), running=running))
        return flags.may_run(self._flags)

    def _post(self, report: ShardReport) -> None:
        with suppress(RedisError):
            self._context.cache.post_report(self._job_id, self._shard, report)

    def _excuse_if_cut_off(self) -> None:
        """Record that the lease may expire for lack of Redis, so that nobody takes that for a crash."""
        if self._lease.was_cut_off and not self._is_excused:
            self._is_excused = True
            self._record(Attempt(self._context.identity.worker, "Redis could not be reached", excused=True))

    def _record(self, attempt: Attempt) -> None:
        record_attempt(self._store, self._job_id, self._shard, self._lease.token, replace(attempt, at=time.time()))


def store_failed(context: WorkerContext, job_id: str, error: StoreError) -> None:
    """Fail the job if a record is corrupt. Any other error may be the job's or this worker's, so both back off."""
    with suppress(StoreError):
        if isinstance(error, CorruptRecord):
            fail_job(context, job_id, str(error))
            return
    log_warning("store_failed", str(error), job=job_id)
    back_off(context, job_id, str(error))


def fail_job(context: WorkerContext, job_id: str, cause: str) -> None:
    if flags.takes_results(flags.of_job(context.store, job_id)):  # Else the job is just being deleted.
        flags.request_stop(context.store, job_id, flags.StopReason("failed", cause))
        with suppress(RedisError):
            context.cache.request_refresh(job_id)


def back_off(context: WorkerContext, job_id: str, cause: str) -> None:
    """Report the error, and take no shard for a few seconds, so that another worker may try."""
    context.last_failure = cause
    with suppress(RedisError):
        context.cache.post_error(job_id, cause)
    context.back_off_until = time.monotonic() + _BACK_OFF_SECONDS
