"""Each pass of the controller reads the state, ends the jobs that are over, and queues what should run.

A controller keeps nothing that it cannot read again, and two at once do no harm. Electing a leader only saves work.
"""

import math
import time
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from warmbatch.fleet.controller.active_jobs import ActiveJob, ActiveJobs
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.controller.dispatch import QUEUE_LENGTH, FairShare, RunnableJob
from warmbatch.fleet.controller.engine_switches import OpenJob, plan_switches, will_be_served
from warmbatch.fleet.controller.recipe_runs import RecipeRuns
from warmbatch.fleet.controller.schedule_watcher import ScheduleWatcher
from warmbatch.fleet.controller.shard_queues import ShardQueues
from warmbatch.fleet.controller.validation import Validations
from warmbatch.fleet.events import log_event
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.backlog import publish_backlog
from warmbatch.fleet.redis.registry import (
    WorkerGroup,
    WorkerInfo,
    prune_workers,
    read_workers,
    ready_groups,
    why_unmatched,
)
from warmbatch.fleet.redis.state_cache import SHARDING_LEASE, CachedJob, StateCache
from warmbatch.fleet.redis.switch_requests import post_switches
from warmbatch.fleet.schedules.records import Schedule
from warmbatch.fleet.timings import Timings
from warmbatch.jobs import deletion, flags, stop_conditions
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.flags import StopReason
from warmbatch.jobs.progress import timeline
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store
from warmbatch.teams import uploaded_files


class _Dispatchable(NamedTuple):
    """A job whose shards may run."""

    job: JobRecord
    pin: ModelPin | None
    cached: CachedJob


class Controller:
    def __init__(
        self,
        store: Store,
        cache: StateCache,
        background: BackgroundTasks,
        metrics: ControllerMetrics,
        *,
        timings: Timings,
        submitter_wait: float,
        match_wait: float,
        declared_schedules: dict[str, Schedule] | None,
    ) -> None:
        """A job fails after `submitter_wait` seconds with no submitter, or `match_wait` with no matching worker."""
        self._store = store
        self._cache = cache
        self._background = background
        self._metrics = metrics
        self._timings = timings
        self._submitter_wait = submitter_wait
        self._match_wait = match_wait
        self._jobs = ActiveJobs(store)
        self._recipe_runs = RecipeRuns(store, cache, background)
        self._schedules = ScheduleWatcher(
            store, cache, background, metrics, declared=declared_schedules, poll_seconds=timings.schedule_poll_seconds
        )
        self._validations = Validations(store, cache, background)
        self._queues = ShardQueues(cache)
        self._fair_shares: dict[WorkerGroup, FairShare] = {}  # It has an entry for each group with a ready worker.
        self._workers: list[WorkerInfo] = []
        self._refresh_requests = -1
        self._refresh_at = 0.0
        self._cleanup_at = 0.0

    def reconcile(self, dispatch: bool) -> bool:
        """Make one pass. Return whether a queue is full, so that it may need topping up at any moment."""
        # This is read first, because a background task requests a refresh before it stops counting as busy.
        busy = self._background.busy_ids
        refresh_requests = self._cache.refresh_requests()
        is_refresh_due = refresh_requests != self._refresh_requests or time.monotonic() >= self._refresh_at
        if is_refresh_due:
            self._refresh(self._cache.now())
            self._refresh_requests = refresh_requests
            self._refresh_at = time.monotonic() + self._timings.refresh_seconds

        now = self._cache.now()
        jobs = [active for active in self._jobs.all if active.id not in busy and not active.is_set_aside]
        dispatchable = []
        for active, cached in zip(jobs, self._cache.read_jobs(active.id for active in jobs), strict=True):
            with self._jobs.containing_errors(active):
                if self._reconcile_job(active, cached, now) and active.job:
                    dispatchable.append(_Dispatchable(active.job, active.pin, cached))
        self._validations.start(self._jobs.all, busy)
        self._publish_backlog(dispatchable)
        if not dispatch:
            return False
        if is_refresh_due:
            self._request_switches(dispatchable)
        lengths = [self._fill_queue(group, dispatchable, now) for group in self._fair_shares]
        return QUEUE_LENGTH in lengths

    def _refresh(self, now: float) -> None:
        """List the workers, jobs, recipe runs and schedules again."""
        workers = self._workers = read_workers(self._cache.redis, self._cache.fleet, now)
        self._fair_shares = {group: self._fair_shares.get(group) or FairShare() for group in ready_groups(workers)}
        for job_id in self._jobs.refresh():
            self._cache.forget(job_id)  # This revokes its leases, in case whoever ended it could not.
        self._recipe_runs.reconcile({active.id for active in self._jobs.all})
        self._schedules.reconcile(now)
        self._metrics.workers.show(Counter((worker.model, worker.state) for worker in workers))
        self._metrics.jobs.show(Counter((active.job.model,) for active in self._jobs.all if active.job))
        if time.monotonic() >= self._cleanup_at:
            self._cleanup_at = time.monotonic() + self._timings.cleanup_seconds
            self._clean_up(workers, now)

    def _clean_up(self, workers: list[WorkerInfo], now: float) -> None:
        """Remove the workers, jobs and uploaded files whose time is up."""
        prune_workers(self._cache.redis, workers, now)
        self._cache.keep(active.id for active in self._jobs.all)
        for key, job_id in deletion.due_deletions(self._store, now):
            self._background.start(job_id, partial(deletion.delete_due_job, self._store, key, job_id, now))
        in_use = {file.id for active in self._jobs.all if active.pending_input for file in active.pending_input.files}
        for key, team, file_id in uploaded_files.due_expiries(self._store, now):
            if file_id not in in_use:
                work = partial(uploaded_files.carry_out_expiry, self._store, key, team, file_id, now)
                self._background.start(f"file:{file_id}", work)

    def _reconcile_job(self, active: ActiveJob, cached: CachedJob, now: float) -> bool:
        """Stop or finalize the job if that is due. Return whether its shards may run."""
        job = active.job
        if cached.holders or not cached.progress or cached.progress.partial or cached.spent_reports:
            active.was_touched = True
        if not job or flags.OPEN not in active.flags:
            if self._is_abandoned(active, cached, now):
                self._background.start(active.id, partial(self._store.delete_all, keys.job_flags(active.id)))
            return False
        if flags.STOP_REASON not in active.flags and (stop_reason := self._stop_reason(active, job, cached, now)):
            flags.request_stop(self._store, job.id, stop_reason)
            active.flags.add(flags.STOP_REASON)
        if not flags.may_run(active.flags):
            self._cache.revoke(job.id, cached.running_shards(now))
        if flags.STOP_REASON in active.flags or (cached.progress and cached.progress.is_complete):
            self._background.start(job.id, partial(self._finalize, job, now))
            return False
        if cached.progress and cached.holders:
            self._extend_timeline(active, cached.progress, now)
        return bool(active.manifest) and flags.may_run(active.flags)

    def _extend_timeline(self, active: ActiveJob, progress: JobProgress, now: float) -> None:
        if active.last_point is None:
            active.timeline_began = now
            active.last_point = timeline.Point(at=now, rows=0, prompt_tokens=0, completion_tokens=0)
        min_seconds = self._timings.timeline_seconds
        if point := timeline.next_point(active.last_point, active.timeline_began, progress.counters, now, min_seconds):
            active.last_point = point
            timeline.write_point(self._store, active.id, point)

    def _stop_reason(self, active: ActiveJob, job: JobRecord, cached: CachedJob, now: float) -> StopReason | None:
        """Bring the job's progress up to date, and return the reason to stop it early, if there is one."""
        if not active.manifest:
            if not active.pending_input and self._is_abandoned(active, cached, now):
                return stop_conditions.ABANDONED
            return stop_conditions.past_deadline(job, now)
        progress = self._update_progress(job, active.manifest, cached)
        return (
            self._unmatched_too_long(active, job, cached, now)
            or stop_conditions.past_deadline(job, now)
            or stop_conditions.failing_too_much(job, active.manifest, progress)
            or stop_conditions.over_budget(job, active.manifest, progress)
        )

    def _update_progress(self, job: JobRecord, manifest: Manifest, cached: CachedJob) -> JobProgress:
        if cached.progress is None:
            cached.progress = JobProgress.from_store(self._store, job.id, manifest)
            self._cache.post_progress(job.id, cached.progress)
        elif cached.spent_reports:
            self._cache.post_progress(job.id, cached.progress, cached.spent_reports)
        return cached.progress

    def _unmatched_too_long(
        self, active: ActiveJob, job: JobRecord, cached: CachedJob, now: float
    ) -> StopReason | None:
        """Count down while workers serve the job's model and none of them matches the job or is going to."""
        mismatch = why_unmatched(job, active.pin, set(self._fair_shares)) if flags.may_run(active.flags) else None
        if not mismatch or will_be_served(job, active.pin, self._workers):
            if cached.give_up_at is not None:
                self._cache.post_give_up_at(job.id, None)
            return None
        if cached.give_up_at is None:
            cached.give_up_at = now + self._match_wait
            self._cache.post_give_up_at(job.id, cached.give_up_at)
        return stop_conditions.unmatched(mismatch, self._match_wait) if now >= cached.give_up_at else None

    def _is_abandoned(self, active: ActiveJob, cached: CachedJob, now: float) -> bool:
        if cached.is_held(SHARDING_LEASE, now):
            active.unattended_since = None
            return False
        active.unattended_since = active.unattended_since or now
        return now - active.unattended_since > self._submitter_wait

    def _finalize(self, job: JobRecord, now: float) -> None:
        status = finalize(self._store, job, now)
        self._cache.forget(job.id)  # If the cached progress was wrong, the next pass reads it from the store.
        if status:
            self._metrics.ended.labels(status.state).inc()
            message = f"Job {job.id} {status.state}: {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded."
            log_event("job_ended", message, job=job.id, state=status.state)

    def _publish_backlog(self, dispatchable: list[_Dispatchable]) -> None:
        backlog: dict[str, int] = defaultdict(int)
        for job, _, cached in dispatchable:
            assert cached.progress
            backlog[job.model] += cached.progress.unfinished_count
        publish_backlog(self._cache.redis, self._cache.fleet, backlog)
        self._metrics.backlog.show({(model,): shards for model, shards in backlog.items()})

    def _request_switches(self, dispatchable: list[_Dispatchable]) -> None:
        jobs = [
            OpenJob(job, pin, cached.progress.unfinished_count) for job, pin, cached in dispatchable if cached.progress
        ]
        post_switches(self._cache.redis, self._cache.fleet, plan_switches(jobs, self._workers))

    def _fill_queue(self, group: WorkerGroup, dispatchable: list[_Dispatchable], now: float) -> int:
        """Put the next shards into the group's queue, and return the queue's length."""
        jobs = [
            RunnableJob(
                job_id=job.id,
                # A job that the store keeps refusing must not hold up the others.
                priority=-math.inf if cached.recent_error(now) else job.options.priority,
                created_at=job.created_at,
                free_shards=cached.free_shards(now),
            )
            for job, pin, cached in dispatchable
            if not group.mismatch(job, pin)
        ]
        queue = group.queue(self._cache.fleet)
        waiting = self._queues.read(queue)
        wanted = self._fair_shares[group].plan(jobs, waiting)
        self._queues.write(queue, waiting, wanted)
        return len(wanted)
