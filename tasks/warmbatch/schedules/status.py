"""A schedule's next and last run: what `schedule list --json` prints."""

from collections.abc import Iterator
from itertools import chain, islice

from msgspec import Struct

from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import find_job
from warmbatch.recipes.state.lookup import find_run
from warmbatch.recipes.state.status import read_run_state
from warmbatch.schedules.policy import next_due
from warmbatch.schedules.records import (
    Launch,
    Schedule,
    definition_log,
    last_trigger,
    latest_versions,
    read_launch,
    trigger_log,
)
from warmbatch.storage.store.base import Store

_LOOKED_BACK = 20
_WRONG = ("failed", "short", "expired")


class LastRun(Struct, frozen=True):
    due: int
    began_at: float
    outcome: str
    id: str | None = None  # Of a recipe's run or of a job.
    error: str | None = None

    @property
    def is_going(self) -> bool:
        return self.outcome in ("starting", "in_progress")

    @property
    def went_wrong(self) -> bool:
        return self.outcome in _WRONG


class ScheduleStatus(Struct, frozen=True):
    name: str
    cron: str
    timezone: str
    recipe: str | None
    input: str | None
    declared: bool
    next: int | None  # In the past, it is waiting for a controller or for the last run.
    last: LastRun | None
    missed_at: float | None
    last_ended: LastRun | None


def schedule_status(store: Store, schedule: Schedule) -> ScheduleStatus:
    firing = last_trigger(store, schedule.name)
    runs = islice(_runs(store, schedule.name, firing.latest_run if firing else None), _LOOKED_BACK)
    last = next(runs, None)
    return ScheduleStatus(
        name=schedule.name,
        cron=schedule.cron,
        timezone=schedule.timezone,
        recipe=schedule.script.values["name"] if schedule.script else None,
        input=schedule.input,
        declared=schedule.is_declared,
        next=next_due(schedule, firing),
        last=last,
        missed_at=(firing.missed_at or None) if firing else None,
        last_ended=next((run for run in chain([last], runs) if run and not run.is_going), None),
    )


def schedule_statuses(store: Store) -> list[ScheduleStatus]:
    schedules = (definition_log(store, name).require(version) for name, version in latest_versions(store).items())
    return [schedule_status(store, schedule) for schedule in schedules if not schedule.is_removed]


def _runs(store: Store, name: str, number: int | None) -> Iterator[LastRun]:
    """From that firing's backwards."""
    while number is not None:
        ran = trigger_log(store, name).require(number)
        yield LastRun(ran.due, ran.at, *_outcome(store, read_launch(store, name, number)))
        number = ran.last_run


def _outcome(store: Store, launch: Launch | None) -> tuple[str, str | None, str | None]:
    if launch is None:
        return "starting", None, None
    if launch.run and (run := find_run(store, launch.run)):
        state, error, _ = read_run_state(store, run)
        return state, run.id, error
    if launch.job and (job := find_job(store, launch.job)):
        if not (status := final_status(store, job)):
            return "in_progress", job.id, None
        rows, tolerated = status.rows, status.max_failed
        if status.state == "completed" and (
            not rows.succeeded or rows.failed > rows.total * (1 if tolerated is None else tolerated)
        ):
            return "failed", job.id, f"{rows.failed:,} of its {rows.total:,} rows failed."
        return status.state, job.id, status.error
    if launch.run or launch.job:
        return "deleted", launch.run or launch.job, None
    return "failed" if launch.error else "no_new_rows", None, launch.error
