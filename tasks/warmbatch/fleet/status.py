"""Reads a job's status.

With Redis that takes a few requests whatever the job's size. Without Redis it takes one for each shard that has begun.
"""

import time

from msgspec.structs import replace
from redis import RedisError

from warmbatch.fleet.redis.registry import WorkerInfo, read_workers, ready_groups, why_unmatched
from warmbatch.fleet.redis.state_cache import CachedJob, StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.progress.incidents import read_incidents
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.statistics import fleet_statistics
from warmbatch.jobs.progress.status import Shards, State, Status, final_status, unfinished_status
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.progress.time_left import seconds_left
from warmbatch.jobs.progress.wait_reasons import WaitReason
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store


def read_status(store: Store, cache: StateCache | None, job: JobRecord, with_details: bool = True) -> Status:
    """Return the job's status.

    The details of what a job waits for name addresses, and workers that may be another team's. Without
    `with_details` they are left out.
    """
    if status := final_status(store, job):
        return status
    job_flags = flags.of_job(store, job.id)
    if not job_flags and (status := final_status(store, job)):
        return status  # It has only just ended.
    manifest = records.read(store, keys.manifest(job.id), Manifest)

    reasons = []
    if not job_flags:
        reasons.append(WaitReason("run_command"))
    elif flags.PAUSED in job_flags and flags.STOP_REASON not in job_flags:
        reasons.append(WaitReason("resume"))

    now = time.time()
    cached = CachedJob()
    if cache and job_flags:
        try:
            now = cache.now()
            (cached,) = cache.read_jobs([job.id])
            if not cache.has_controller(now):
                reasons.append(WaitReason("controller"))
        except RedisError as error:
            reasons.append(WaitReason("redis", str(cache.broker.explain(error))))
            cache = None

    progress = cached.progress or (JobProgress.from_store(store, job.id, manifest) if manifest else JobProgress())
    state, closing_at = _state(store, job, job_flags, manifest, progress, now)
    running = len(cached.running_shards(now))
    if not running and (message := cached.recent_error(now)):
        reasons.append(WaitReason("store", message))
    if cache and state == "in_progress" and flags.may_run(job_flags) and not running:
        reason = _worker_reason(store, cache, job, cached, now)
        if reason and not (reason.kind == "turn" and reasons):  # Its turn comes only when nothing else is wrong.
            reasons.append(reason)
    if not with_details:
        reasons = [_without_private_detail(reason) for reason in reasons]

    manifest = manifest or Manifest([])
    summary = progress.summary()
    summary.merge(ResultSummary(manifest.kept))
    total = sum(map(bool, manifest.shard_rows))
    running_rows = cached.running_rows(now)
    # A local run stores its attempts in advance.
    repeated, incidents = read_incidents(store, job.id) if job_flags and total else (0, [])
    status = unfinished_status(
        job,
        manifest,
        fleet_statistics(store, job, manifest, summary, progress.counters, now, running_rows),
        state=state,
        closing_at=closing_at,
        paused=flags.PAUSED in job_flags,
        wait_reasons=reasons,
        shards=Shards(total=total, finished=total - progress.unfinished_count, running=running, repeated=repeated),
    )
    status = replace(status, worker_seconds=round(summary.worker_seconds, 3), incidents=incidents)
    if state != "in_progress" or status.waiting_for:
        return status
    done = progress.counters
    left = seconds_left(done - manifest.reused, running_rows, manifest.rows - done.rows, status.seconds.run)
    return replace(status, seconds_left=left and round(left, 1))


def _state(
    store: Store, job: JobRecord, job_flags: set[str], manifest: Manifest | None, progress: JobProgress, now: float
) -> tuple[State, float | None]:
    """Return the job's state and, if it is being cancelled or finalized, the time at which that began."""
    if flags.STOP_REASON in job_flags:
        stop_reason = flags.read_stop_reason(store, job.id)
        if stop_reason and stop_reason.state == "cancelled":
            return "cancelling", stop_reason.at or now
    elif manifest is None:
        return "validating", None
    elif not progress.is_complete:
        return "in_progress", None
    end = records.read(store, keys.end(job.id), JobEnd)
    return "finalizing", end.ended_at if end else now


def _worker_reason(store: Store, cache: StateCache, job: JobRecord, cached: CachedJob, now: float) -> WaitReason | None:
    """Say why no worker is running a job that may run. Return None if Redis cannot tell."""
    try:
        all_workers = read_workers(cache.redis, None, now)
    except RedisError:
        return None
    workers = [worker for worker in all_workers if worker.fleet == cache.fleet and worker.model == job.model]
    groups = ready_groups(workers)
    if mismatch := why_unmatched(job, read_pin(store, job), groups):
        fails_in = round(max(0.0, cached.give_up_at - now), 3) if cached.give_up_at else None
        return WaitReason("matching_worker", mismatch, fails_in_seconds=fails_in)
    if groups:
        return WaitReason("turn")
    if any(worker.is_alive for worker in workers):
        return WaitReason("worker_warm_up")
    return WaitReason("worker", _why_no_worker(workers, all_workers, cache.fleet))


def _why_no_worker(gone: list[WorkerInfo], all_workers: list[WorkerInfo], fleet: str) -> str | None:
    if gone and gone[0].last_failure:
        return f"the last one failed: {gone[0].last_failure.message}"
    alive = [worker for worker in all_workers if worker.is_alive]
    if models := sorted({worker.model for worker in alive if worker.fleet == fleet}):
        return f"the live workers serve {', '.join(models)}"
    return "the live workers use another --store" if alive else None


def _without_private_detail(reason: WaitReason) -> WaitReason:
    """Keep only a mismatch's detail, which is about the job's own model."""
    return reason if reason.kind == "matching_worker" else WaitReason(reason.kind)
