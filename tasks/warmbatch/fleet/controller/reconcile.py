"""Each pass of the controller reads the state, ends the jobs that are over, and queues what should run.

A controller keeps nothing that it cannot read again, and two at once do no harm. Electing a leader only saves work.
"""

import math
import time
from collections import Counter
from functools import partial

from warmbatch.fleet.controller.active_jobs import READ_AT_ONCE, ActiveJob, ActiveJobs
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.controller.dispatch import QUEUE_LENGTH, FairShare, RunnableJob
from warmbatch.fleet.controller.engine_switches import OpenJob, plan_switches, will_be_served
from warmbatch.fleet.controller.recipe_runs import runs_to_advance
from warmbatch.fleet.controller.schedule_watcher import ScheduleWatcher
from warmbatch.fleet.controller.shard_queues import ShardQueues
from warmbatch.fleet.controller.survey import Survey, survey
from warmbatch.fleet.controller.upkeep import Upkeep
from warmbatch.fleet.events import log_event, log_warning
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.backlog import publish_backlog
from warmbatch.fleet.redis.queued_rows import QueuedRows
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
from warmbatch.fleet.schedules.records import Schedule, is_launching
from warmbatch.fleet.timings import Timings
from warmbatch.fleet.user_work.recipe_run import AdvanceRun
from warmbatch.fleet.user_work.sandbox import Sandbox
from warmbatch.fleet.user_work.tasks import Task, TaskBoard, post_board
from warmbatch.fleet.webhooks.outbox import announce_job
from warmbatch.jobs import flags, stop_conditions
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.flags import StopReason
from warmbatch.jobs.progress import timeline
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

_SURVEY_SECONDS_PER_JOB = 2e-4  # So surveys take about a hundredth of the time, however many jobs there are.
_RESERVED_SECONDS = 60.0  # A submitter may reserve room in a queue for this long before its job is listed.


class Controller:
    def __init__(
        self,
        store: Store,
        cache: StateCache,
        background: BackgroundTasks,
        sandbox: Sandbox,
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
        self._jobs = ActiveJobs(store, timings.refresh_seconds)
        self._schedules = ScheduleWatcher(
            store,
            cache,
            background,
            sandbox,
            metrics,
            declared=declared_schedules,
            poll_seconds=timings.schedule_poll_seconds,
        )
        self._upkeep = Upkeep(store, background, timings.sweep_seconds)
        self._queues = ShardQueues(cache)
        self._queued_rows = QueuedRows(cache)
        self._fair_shares: dict[WorkerGroup, FairShare] = {}  # It has an entry for each group with a ready worker.
        self._workers: list[WorkerInfo] = []
        self._runs: list[AdvanceRun] = []
        self._survey = Survey()
        self._refresh_requests = -1
        self._refreshed_at = 0.0  # On Redis's clock. The following are on this process's.
        self._refresh_at = 0.0
        self._survey_at = 0.0
        self._cleanup_at = 0.0
        self._are_switches_due = False
        self.board = TaskBoard([], at=0.0)

    def start_afresh(self) -> None:
        """Take note that Redis may have lost its state, or that another controller has led meanwhile."""
        self._jobs.distrust()
        self._refresh_at = 0.0
        self.board = TaskBoard([], at=0.0)

    def reconcile(self, dispatch: bool) -> bool:
        """Make one pass. Return whether a queue is full, so that it may need topping up at any moment."""
        # This is read first, because a background task requests a refresh before it stops counting as busy.
        busy = self._background.busy_ids
        refresh_requests = self._cache.refresh_requests()
        if refresh_requests != self._refresh_requests or time.monotonic() >= self._refresh_at:
            self._refresh_requests = refresh_requests
            self._refresh_at = 0.0  # If this one fails, the next pass makes it.
            self._refresh(self._cache.now())

        now = self._cache.now()
        self._look_at(self._jobs.for_pass(), busy, now)
        if time.monotonic() >= self._survey_at:
            self._survey_at = time.monotonic() + _SURVEY_SECONDS_PER_JOB * len(self._jobs.by_id)
            self._take_survey(dispatch, now)
        self._post_tasks()
        if time.monotonic() >= self._cleanup_at and not self._jobs.has_unread:
            self._cleanup_at = time.monotonic() + self._timings.cleanup_seconds
            prune_workers(self._cache.redis, self._workers, now)
            self._upkeep.start_what_is_due(self._jobs.files_in_use(), now)
        if not dispatch:
            return False
        lengths = [self._fill_queue(group, now) for group in self._fair_shares]
        return QUEUE_LENGTH in lengths or self._jobs.has_unread

    def _refresh(self, now: float) -> None:
        """List the workers, recipe runs and schedules again, and the jobs that have changed."""
        self._read_workers(now)
        changed = self._cache.take_changed_jobs(READ_AT_ONCE)
        self._forget(self._jobs.list_some(changed))
        if self._jobs.is_listing_due:
            self._forget(self._jobs.list_all())
            self._cache.keep(self._jobs.by_id)
            self._correct_queued_rows(now)
        self._jobs.read_new_pins()
        self._runs = runs_to_advance(self._store, self._cache, self._jobs.by_id)
        self._schedules.reconcile(now)
        self._are_switches_due = True
        self._refreshed_at = now
        if len(changed) < READ_AT_ONCE:
            self._refresh_at = time.monotonic() + self._timings.refresh_seconds

    def _read_workers(self, now: float) -> None:
        were_alive = {worker.name for worker in self._workers if worker.is_alive}
        workers = self._workers = read_workers(self._cache.redis, self._cache.fleet, now)
        for worker in workers:
            if worker.state == "lost" and worker.name in were_alive:
                message = f"The worker {worker.name} has stopped answering, with {worker.shards:,} shards open."
                log_warning("worker_lost", message, worker=worker.name)
        self._fair_shares = {group: self._fair_shares.get(group) or FairShare() for group in ready_groups(workers)}
        self._metrics.workers.show(Counter((worker.model, worker.state) for worker in workers))

    def _forget(self, gone: list[ActiveJob]) -> None:
        for active in gone:
            active.may_run = False
            active.pending_input = None
            self._cache.forget(active.id)  # This revokes its leases, in case whoever ended it could not.
        self._queued_rows.update({(active.job.options.team, active.id): 0 for active in gone if active.job})

    def _correct_queued_rows(self, now: float) -> None:
        """Remove what submitters reserved before they died, and restore the inputs that Redis has lost."""
        counted = self._queued_rows.of_jobs()
        changes = {
            (team, job_id): 0
            for team, job_id in counted
            if job_id not in self._jobs.by_id and records.time_of(job_id) + _RESERVED_SECONDS < now
        }
        for active in self._jobs.by_id.values():
            if active.job:
                key = active.job.options.team, active.id
                if (rows := active.rows_left) is None and active.pending_input and key not in counted:
                    rows = active.pending_input.least_rows
                if rows is not None and rows != counted.get(key, 0):
                    changes[key] = rows
        self._queued_rows.update(changes)

    def _look_at(self, jobs: list[ActiveJob], busy: set[str], now: float) -> None:
        """Bring these jobs up to date, and keep watching those on which something is happening."""
        self._jobs.watch(active.id for active in jobs if active.id in busy)
        for active in jobs:
            active.may_run = active.may_run and active.id not in busy and not active.is_set_aside
        jobs = [active for active in jobs if active.id not in busy and not active.is_set_aside]
        changes = {}
        for active, cached in zip(jobs, self._cache.read_jobs(active.id for active in jobs), strict=True):
            active.cached = cached
            active.may_run = False
            with self._jobs.containing_errors(active):
                active.may_run = self._reconcile_job(active, cached, now)
            if not active.is_at_rest:
                self._jobs.watch([active.id])
            if active.job and (rows := active.rows_left) is not None and rows != active.counted_rows:
                changes[active.job.options.team, active.id] = active.counted_rows = rows
        self._queued_rows.update(changes)

    def _take_survey(self, dispatch: bool, now: float) -> None:
        self._survey = survey(self._jobs.by_id.values(), self._fair_shares.keys(), now)
        self._jobs.watch(self._survey.overdue[:READ_AT_ONCE])
        publish_backlog(self._cache.redis, self._cache.fleet, self._survey.shards_by_model)
        self._metrics.backlog.show({(model,): shards for model, shards in self._survey.shards_by_model.items()})
        self._metrics.jobs.show({(model,): jobs for model, jobs in self._survey.jobs_by_model.items()})
        if dispatch and self._are_switches_due:
            self._are_switches_due = False
            self._request_switches()

    def _post_tasks(self) -> None:
        tasks: list[Task] = [task for task in self._survey.validations if self._is_pending(task.id)]
        board = TaskBoard([*tasks, *self._runs], self._refreshed_at)
        if board != self.board and (board.tasks or self.board.tasks or not self.board.at):
            post_board(self._cache, board)
        self.board = board

    def _is_pending(self, job_id: str) -> bool:
        active = self._jobs.by_id.get(job_id)
        return bool(active and active.pending_input and flags.takes_results(active.flags))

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
            self._queued_rows.update({(job.options.team, job.id): 0})  # Before anyone can see that it has ended.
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
        running = active.cached.running_rows(now)
        point = timeline.next_point(
            active.last_point, active.timeline_began, progress.counters, running, now, min_seconds
        )
        if point:
            active.last_point = point
            timeline.write_point(self._store, active.id, point)

    def _stop_reason(self, active: ActiveJob, job: JobRecord, cached: CachedJob, now: float) -> StopReason | None:
        """Bring the job's progress up to date, and return the reason to stop it early, if there is one."""
        if not active.manifest:
            if not active.pending_input and self._is_abandoned(active, cached, now) and not self._will_be_stored(job):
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

    def _will_be_stored(self, job: JobRecord) -> bool:
        """Return whether a schedule submits the job again, or has just done so."""
        is_pending = is_launching(self._store, job.options.labels.get("schedule"))
        return is_pending or records.exists(self._store, keys.manifest(job.id))

    def _finalize(self, job: JobRecord, now: float) -> None:
        status = finalize(self._store, job, now, announce=partial(announce_job, self._store, job))
        self._cache.forget(job.id)  # If the cached progress was wrong, the next pass reads it from the store.
        if status:
            self._metrics.ended.labels(status.state).inc()
            message = f"Job {job.id} {status.state}: {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded."
            log_event("job_ended", message, job=job.id, state=status.state)

    def _request_switches(self) -> None:
        jobs = []
        if any(worker.engines for worker in self._workers):
            jobs = [
                OpenJob(active.job, active.pin, active.cached.progress.unfinished_count)
                for active in self._jobs.by_id.values()
                if active.may_run and active.job and active.cached.progress
            ]
        post_switches(self._cache.redis, self._cache.fleet, plan_switches(jobs, self._workers))

    def _fill_queue(self, group: WorkerGroup, now: float) -> int:
        """Put the next shards into the group's queue, and return the queue's length."""
        jobs = [
            RunnableJob(
                job_id=job.id,
                # A job that the store keeps refusing must not hold up the others.
                priority=-math.inf if active.cached.recent_error(now) else job.options.priority,
                created_at=job.created_at,
                free_shards=active.cached.free_shards(now),
                team=job.options.team,
            )
            for active in self._survey.lines.get(group, [])
            if active.may_run and (job := active.job)
        ]
        queue = group.queue(self._cache.fleet)
        waiting = self._queues.read(queue)
        fair_share = self._fair_shares[group]
        self._jobs.watch(job_id for job_id, _ in fair_share.planned)  # A worker may be about to take its lease.
        wanted = fair_share.plan(jobs, waiting)
        self._jobs.watch(job_id for job_id, _ in wanted)
        self._queues.write(queue, waiting, wanted)
        return len(wanted)
