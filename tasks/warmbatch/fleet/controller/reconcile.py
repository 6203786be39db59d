"""A pass of the controller: read what is, end what is over, and queue what should run.

It keeps nothing that it cannot read again, and two at once do no harm. The lead only saves them the double work.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

from warmbatch.fleet.controller.active_jobs import ActiveJob, ActiveJobs
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.controller.dispatch import QUEUE_LENGTH, FairShare, RunnableJob
from warmbatch.fleet.controller.recipe_runs import RecipeRuns
from warmbatch.fleet.controller.shard_queues import ShardQueues
from warmbatch.fleet.controller.validation import Validations
from warmbatch.fleet.events import event
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.backlog import publish_backlog
from warmbatch.fleet.redis.registry import Pool, prune_workers, read_workers, ready_groups, why_unmatched
from warmbatch.fleet.redis.state_cache import CUTTING, CachedJob, StateCache
from warmbatch.jobs import deletion, flags, stop_conditions
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.flags import StopReason
from warmbatch.jobs.progress import timeline
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store
from warmbatch.teams import uploaded_files

_LOOK_SECONDS = 3.0  # Between listings of the store, unless someone rings.
_TIDY_SECONDS = 10.0

_Runnable = tuple[ActiveJob, CachedJob]


class Controller:
    def __init__(
        self,
        store: Store,
        board: StateCache,
        background: BackgroundTasks,
        metrics: ControllerMetrics,
        *,
        patience: float,
        match_wait: float,
        duty: Callable[[float], None],
    ) -> None:
        """It waits `patience` seconds for a silent submitter, and `match_wait` for a worker that matches a job.

        `duty` is called with the time whenever it looks at the store, and leaves heavy work to chores.
        """
        self._store, self._board, self._background, self._metrics = store, board, background, metrics
        self._patience, self._match_wait = patience, match_wait
        self._jobs, self._runs, self._duty = ActiveJobs(store), RecipeRuns(store, board, background), duty
        self._queues, self._validations = ShardQueues(board), Validations(store, board, background)
        self._turns: dict[Pool, FairShare] = {}
        self._refresh_requests, self._look_at, self._tidy_at = -1, 0.0, 0.0

    def run_pass(self, dispatch: bool) -> bool:
        """Returns whether a queue is full, so that it may need topping up at any moment."""
        busy = self._background.busy_jobs  # Before the bell, which a chore rings before it counts as over.
        refresh_requests, now = self._board.refresh_requests(), self._board.now()
        if refresh_requests != self._refresh_requests or time.monotonic() >= self._look_at:
            self._look(now)
            self._refresh_requests, self._look_at = refresh_requests, time.monotonic() + _LOOK_SECONDS
            now = self._board.now()
        jobs = [active for active in self._jobs.all if active.id not in busy and not active.is_set_aside]
        hinted = zip(jobs, self._board.read_jobs(active.id for active in jobs), strict=True)
        runnable = []
        for active, cached in hinted:
            with self._jobs.containing_errors(active):
                if self._tend(active, cached, now):
                    runnable.append((active, cached))
        self._validations.start(self._jobs.all, busy)
        self._publish(runnable)
        groups = self._turns.items() if dispatch else ()
        return QUEUE_LENGTH in [self._fill_queue(group, turns, runnable, now) for group, turns in groups]

    def _look(self, now: float) -> None:
        workers = read_workers(self._board.redis, self._board.fleet, now)
        self._turns = {group: self._turns.get(group) or FairShare() for group in ready_groups(workers)}
        for job_id in self._jobs.refresh():
            self._board.forget(job_id)  # Which breaks its leases, if whoever ended it could not.
        self._runs.tend({active.id for active in self._jobs.all})
        self._duty(now)
        self._metrics.workers.show(Counter((worker.model, worker.state) for worker in workers))
        self._metrics.jobs.show(Counter((active.job.model,) for active in self._jobs.all if active.job))
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + _TIDY_SECONDS
            prune_workers(self._board.redis, workers, now)
            self._board.keep(active.id for active in self._jobs.all)
            for key, job_id in deletion.due_deletions(self._store, now):
                self._background.start(job_id, partial(deletion.carry_out, self._store, key, job_id, now))
            in_use = {file.id for active in self._jobs.all if active.ticket for file in active.ticket.files}
            for key, team, file_id in uploaded_files.due_expiries(self._store, now):
                if file_id not in in_use:
                    work = partial(uploaded_files.carry_out_expiry, self._store, key, team, file_id, now)
                    self._background.start(f"file:{file_id}", work)

    def _tend(self, active: ActiveJob, cached: CachedJob, now: float) -> bool:
        """Returns whether the job's shards may run."""
        job = active.job
        active.was_touched |= bool(
            cached.holders or not cached.progress or cached.progress.partial or cached.spent_reports
        )
        if not job or flags.OPEN not in active.marks:
            if self._is_abandoned(active, cached, now):
                self._background.start(active.id, partial(self._store.delete_all, keys.marks(active.id)))
            return False
        if flags.VERDICT not in active.marks and (verdict := self._judge(active, job, cached, now)):
            flags.request_stop(self._store, job.id, verdict)
            active.marks.add(flags.VERDICT)
        if not flags.may_run(active.marks):
            self._board.revoke(job.id, cached.running_shards(now))
        if flags.VERDICT in active.marks or (cached.progress and cached.progress.is_complete):
            self._background.start(job.id, partial(self._finish, job, now))
            return False
        if cached.progress and cached.holders:
            self._note_progress(active, cached.progress, now)
        return bool(active.manifest) and flags.may_run(active.marks)

    def _note_progress(self, active: ActiveJob, progress: JobProgress, now: float) -> None:
        first, last = active.points = active.points or [timeline.Point(now, 0, 0, 0)] * 2
        if point := timeline.next_point(last, first.at, progress.totals, now):
            active.points = [first, point]
            timeline.note_point(self._store, active.id, point)

    def _judge(self, active: ActiveJob, job: JobRecord, cached: CachedJob, now: float) -> StopReason | None:
        if not active.manifest:
            is_abandoned = not active.ticket and self._is_abandoned(active, cached, now)
            return stop_conditions.ABANDONED if is_abandoned else stop_conditions.past_deadline(job, now)
        cached.progress = progress = self._count(job, active.manifest, cached)
        reason = why_unmatched(job, active.pin, set(self._turns)) if flags.may_run(active.marks) else None
        give_up_at = (cached.give_up_at or now + self._match_wait) if reason else None
        if give_up_at != cached.give_up_at:
            self._board.post_give_up_at(job.id, give_up_at)
        if reason and give_up_at and now >= give_up_at:
            return stop_conditions.unmatched(reason, self._match_wait)
        judges = stop_conditions.failing_too_much, stop_conditions.over_budget
        found = (judge(job, active.manifest, progress) for judge in judges)
        return stop_conditions.past_deadline(job, now) or next(filter(None, found), None)

    def _count(self, job: JobRecord, manifest: Manifest, cached: CachedJob) -> JobProgress:
        progress = cached.progress or JobProgress.from_store(self._store, job.id, manifest)
        if cached.spent_reports or not cached.progress:
            self._board.post_progress(job.id, progress, cached.spent_reports)
        return progress

    def _is_abandoned(self, active: ActiveJob, cached: CachedJob, now: float) -> bool:
        active.unattended_since = None if cached.is_held(CUTTING, now) else active.unattended_since or now
        return now - (active.unattended_since or now) > self._patience

    def _finish(self, job: JobRecord, now: float) -> None:
        status = finalize(self._store, job, now)
        self._board.forget(job.id)  # If the progress was wrong, it is now counted afresh.
        if status:
            self._metrics.ended.labels(status.state).inc()
            message = f"Job {job.id} {status.state}: {status.rows.succeeded:,} of {status.rows.total:,} rows succeeded."
            event("job_ended", message, job=job.id, state=status.state)

    def _publish(self, runnable: list[_Runnable]) -> None:
        backlog: dict[str, int] = defaultdict(int)
        for active, cached in runnable:
            assert active.job and cached.progress
            backlog[active.job.model] += cached.progress.unfinished_count
        publish_backlog(self._board.redis, self._board.fleet, backlog)
        self._metrics.backlog.show({(model,): shards for model, shards in backlog.items()})

    def _fill_queue(self, group: Pool, turns: FairShare, runnable: list[_Runnable], now: float) -> int:
        """Returns its length."""
        jobs = [
            # A job that the store keeps refusing must not hold up the others.
            RunnableJob(
                job.id,
                -math.inf if cached.recent_error(now) else job.terms.priority,
                job.created_at,
                cached.free_shards(now),
            )
            for active, cached in runnable
            if (job := active.job) and not group.mismatch(job, active.pin)
        ]
        queue = group.queue(self._board.fleet)
        waiting = self._queues.read(queue)
        self._queues.write(queue, waiting, wanted := turns.plan(jobs, waiting))
        return len(wanted)
