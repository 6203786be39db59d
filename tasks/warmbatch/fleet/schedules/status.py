"""A schedule's next and last run: what `schedule list --json` prints."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct

from warmbatch.fleet.schedules.policy import next_due
from warmbatch.fleet.schedules.records import (
    Decision,
    Launch,
    Schedule,
    Trigger,
    definition_log,
    last_trigger,
    latest_versions,
    read_launch,
    trigger_log,
)
from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import JobRecord, find_job
from warmbatch.recipes.state.lookup import find_run
from warmbatch.recipes.state.status import read_run_state
from warmbatch.storage.store.base import Store

_RUNS_SEARCHED = 20  # The last run that has ended is looked for among so many.
_TRIGGERS_SEARCHED = 10  # Missed runs are looked for among so many.


class LastRun(Struct, frozen=True):
    due: int
    began_at: float
    outcome: str
    id: str | None = None  # The id of the recipe's run or of the job.
    error: str | None = None

    @property
    def is_going(self) -> bool:
        return self.outcome in ("starting", "in_progress")

    @property
    def went_wrong(self) -> bool:
        return self.outcome in ("failed", "short", "expired")


class MissedRuns(Struct, frozen=True):
    """Due times in a row that did not run: "missed" if they were noticed too late, "skipped" if a run was going."""

    decision: Decision
    count: int
    due: int  # The last of them.


class ScheduleStatus(Struct, frozen=True):
    name: str
    cron: str
    timezone: str
    recipe: str | None
    input: str | None
    declared: bool
    next: int | None  # If it is in the past, the schedule is waiting for a controller or for the last run.
    last: LastRun | None
    missed_at: float | None
    last_ended: LastRun | None
    recently_missed: list[MissedRuns]  # Newest first.


class _Outcome(NamedTuple):
    name: str
    id: str | None = None
    error: str | None = None


def schedule_status(store: Store, schedule: Schedule) -> ScheduleStatus:
    trigger = last_trigger(store, schedule.name)
    runs = islice(_runs(store, schedule.name, trigger.latest_run if trigger else None), _RUNS_SEARCHED)
    last = next(runs, None)
    return ScheduleStatus(
        name=schedule.name,
        cron=schedule.cron,
        timezone=schedule.timezone,
        recipe=schedule.recipe_file.values["name"] if schedule.recipe_file else None,
        input=schedule.input,
        declared=schedule.is_declared,
        next=next_due(schedule, trigger),
        last=last,
        missed_at=(trigger.missed_at or None) if trigger else None,
        last_ended=next((run for run in chain([last], runs) if run and not run.is_going), None),
        recently_missed=list(_recently_missed(store, schedule.name, trigger)),
    )


def schedule_statuses(store: Store) -> list[ScheduleStatus]:
    schedules = (definition_log(store, name).require(version) for name, version in latest_versions(store).items())
    return [schedule_status(store, schedule) for schedule in schedules if not schedule.is_removed]


def _runs(store: Store, name: str, number: int | None) -> Iterator[LastRun]:
    """Yield the run of the trigger with this number, and then each earlier one."""
    while number is not None:
        trigger = trigger_log(store, name).require(number)
        outcome, launched_id, error = _outcome(store, read_launch(store, name, number))
        yield LastRun(due=trigger.due, began_at=trigger.at, outcome=outcome, id=launched_id, error=error)
        number = trigger.last_run


def _recently_missed(store: Store, name: str, trigger: Trigger | None) -> Iterator[MissedRuns]:
    """Yield what this trigger and the few before it did not run."""
    for _ in range(_TRIGGERS_SEARCHED):
        if not trigger or not trigger.missed_at:
            return
        if trigger.decision != "run":
            yield MissedRuns(decision=trigger.decision, count=trigger.count, due=trigger.due)
        trigger = trigger_log(store, name).get(trigger.number - 1) if trigger.number else None


def _outcome(store: Store, launch: Launch | None) -> _Outcome:
    if launch is None:
        return _Outcome("starting")
    if launch.run and (run := find_run(store, launch.run)):
        state = read_run_state(store, run)
        return _Outcome(state.state, run.id, state.error)
    if launch.job and (job := find_job(store, launch.job)):
        return _job_outcome(store, job)
    if launch.run or launch.job:
        return _Outcome("deleted", launch.run or launch.job)
    if launch.error:
        return _Outcome("failed", error=launch.error)
    return _Outcome("no_new_rows")


def _job_outcome(store: Store, job: JobRecord) -> _Outcome:
    """Return how the job went. A completed one has failed if no row succeeded, or more failed than it tolerates."""
    status = final_status(store, job)
    if not status:
        return _Outcome("in_progress", job.id)
    rows = status.rows
    too_many_failed = status.max_failed is not None and rows.failed > rows.total * status.max_failed
    if status.state == "completed" and (not rows.succeeded or too_many_failed):
        return _Outcome("failed", job.id, f"{rows.failed:,} of its {rows.total:,} rows failed.")
    return _Outcome(status.state, job.id, status.error)
