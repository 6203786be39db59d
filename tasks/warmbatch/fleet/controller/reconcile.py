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
from warmbatch.fleet.controller.dispatch import WINDOW, Demand, FairShare
from warmbatch.fleet.controller.recipe_runs import RecipeRuns
from warmbatch.fleet.controller.validation import Validations
from warmbatch.fleet.events import event
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.backlog import publish_backlog
from warmbatch.fleet.redis.queues import ShardQueues
from warmbatch.fleet.redis.registry import Pool, prune_workers, read_workers, ready_pools, why_unmatched
from warmbatch.fleet.redis.state_cache import CUTTING, JobHints, StateCache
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

_Runnable = tuple[ActiveJob, JobHints]


class Controller:
    def __init__(
        self,
        store: Store,
        board: StateCache,
        chores: BackgroundTasks,
        metrics: ControllerMetrics,
        *,
        patience: float,
        match_wait: float,
        duty: Callable[[float], None],
    ) -> None:
        """It waits `patience` seconds for a silent submitter, and `match_wait` for a worker that matches a job.

        `duty` is called with the time whenever it looks at the store, and leaves heavy work to chores.
        """
        self._store, self._board, self._chores, self._metrics = store, board, chores, metrics
        self._patience, self._match_wait = patience, match_wait
        self._jobs, self._runs, self._duty = ActiveJobs(store), RecipeRuns(store, board, chores), duty
        self._queues, self._validations = ShardQueues(board), Validations(store, board, chores)
        self._turns: dict[Pool, FairShare] = {}
        self._rings, self._look_at, self._tidy_at = -1, 0.0, 0.0

    def run_pass(self, dispatch: bool) -> bool:
        """Returns whether a queue is full, so that it may need topping up at any moment."""
        busy = self._chores.busy_jobs  # Before the bell, which a chore rings before it counts as over.
        rings, now = self._board.rings(), self._board.now()
        if rings != self._rings or time.monotonic() >= self._look_at:
            self._look(now)
            self._rings, self._look_at = rings, time.monotonic() + _LOOK_SECONDS
            now = self._board.now()
        jobs = [active for active in self._jobs.all if active.id not in busy and not active.is_set_aside]
        hinted = zip(jobs, self._board.hints(active.id for active in jobs), strict=True)
        runnable = []
        for active, hints in hinted:
            with self._jobs.containing_trouble(active):
                if self._tend(active, hints, now):
                    runnable.append((active, hints))
        self._validations.start(self._jobs.all, busy)
        self._publish(runnable)
        pools = self._turns.items() if dispatch else ()
        return WINDOW in [self._fill_queue(pool, turns, runnable, now) for pool, turns in pools]

    def _look(self, now: float) -> None:
        workers = read_workers(self._board.redis, self._board.fleet, now)
        self._turns = {pool: self._turns.get(pool) or FairShare() for pool in ready_pools(workers)}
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
                self._chores.start(job_id, partial(deletion.carry_out, self._store, key, job_id, now))
            in_use = {file.id for active in self._jobs.all if active.ticket for file in active.ticket.files}
            for key, team, file_id in uploaded_files.due_expiries(self._store, now):
                if file_id not in in_use:
                    work = partial(uploaded_files.carry_out_expiry, self._store, key, team, file_id, now)
                    self._chores.start(f"file:{file_id}", work)

    def _tend(self, active: ActiveJob, hints: JobHints, now: float) -> bool:
        """Returns whether the job's shards may run."""
        job = active.job
        active.was_touched |= bool(hints.holders or not hints.progress or hints.progress.partial or hints.spent_reports)
        if not job or flags.OPEN not in active.marks:
            if self._is_abandoned(active, hints, now):
                self._chores.start(active.id, partial(self._store.delete_all, keys.marks(active.id)))
            return False
        if flags.VERDICT not in active.marks and (verdict := self._judge(active, job, hints, now)):
            flags.request_stop(self._store, job.id, verdict)
            active.marks.add(flags.VERDICT)
        if not flags.may_run(active.marks):
            self._board.revoke(job.id, hints.running_shards(now))
        if flags.VERDICT in active.marks or (hints.progress and hints.progress.is_complete):
            self._chores.start(job.id, partial(self._finish, job, now))
            return False
        if hints.progress and hints.holders:
            self._note_progress(active, hints.progress, now)
        return bool(active.manifest) and flags.may_run(active.marks)

    def _note_progress(self, active: ActiveJob, progress: JobProgress, now: float) -> None:
        first, last = active.points = active.points or [timeline.Point(now, 0, 0, 0)] * 2
        if point := timeline.next_point(last, first.at, progress.totals, now):
            active.points = [first, point]
            timeline.note_point(self._store, active.id, point)

    def _judge(self, active: ActiveJob, job: JobRecord, hints: JobHints, now: float) -> StopReason | None:
        if not active.manifest:
            is_abandoned = not active.ticket and self._is_abandoned(active, hints, now)
            return stop_conditions.ABANDONED if is_abandoned else stop_conditions.past_deadline(job, now)
        hints.progress = progress = self._count(job, active.manifest, hints)
        reason = why_unmatched(job, active.pin, set(self._turns)) if flags.may_run(active.marks) else None
        give_up_at = (hints.give_up_at or now + self._match_wait) if reason else None
        if give_up_at != hints.give_up_at:
            self._board.post_give_up_at(job.id, give_up_at)
        if reason and give_up_at and now >= give_up_at:
            return stop_conditions.unmatched(reason, self._match_wait)
        judges = stop_conditions.failing_too_much, stop_conditions.over_budget
        found = (judge(job, active.manifest, progress) for judge in judges)
        return stop_conditions.past_deadline(job, now) or next(filter(None, found), None)

    def _count(self, job: JobRecord, manifest: Manifest, hints: JobHints) -> JobProgress:
        progress = hints.progress or JobProgress.from_store(self._store, job.id, manifest)
        if hints.spent_reports or not hints.progress:
            self._board.post_progress(job.id, progress, hints.spent_reports)
        return progress

    def _is_abandoned(self, active: ActiveJob, hints: JobHints, now: float) -> bool:
        active.unattended_since = None if hints.is_held(CUTTING, now) else active.unattended_since or now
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
        for active, hints in runnable:
            assert active.job and hints.progress
            backlog[active.job.model] += hints.progress.unfinished_count
        publish_backlog(self._board.redis, self._board.fleet, backlog)
        self._metrics.backlog.show({(model,): shards for model, shards in backlog.items()})

    def _fill_queue(self, pool: Pool, turns: FairShare, runnable: list[_Runnable], now: float) -> int:
        """Returns its length."""
        demands = [
            # A job that the store keeps refusing must not hold up the others.
            Demand(
                job.id, -math.inf if hints.setback(now) else job.terms.priority, job.created_at, hints.free_shards(now)
            )
            for active, hints in runnable
            if (job := active.job) and not pool.mismatch(job, active.pin)
        ]
        queue = pool.queue(self._board.fleet)
        waiting = self._queues.waiting(queue)
        self._queues.make(queue, waiting, wanted := turns.plan(demands, waiting))
        return len(wanted)
