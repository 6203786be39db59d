"""The controller's watch over the schedules."""

import math
from functools import partial

from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.events import event, trouble
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.schedules.definitions import keep_declared
from warmbatch.schedules.launching import launch
from warmbatch.schedules.policy import decide
from warmbatch.schedules.records import (
    Schedule,
    Trigger,
    last_trigger,
    latest_definition,
    latest_versions,
    read_launch,
    trigger_log,
)
from warmbatch.schedules.status import ScheduleStatus, schedule_status
from warmbatch.storage.store.base import Store

_IDLE_SECONDS = 300.0
_BUSY_SECONDS = 10.0  # Between looks at a run that is going.


class ScheduleWatcher:
    def __init__(
        self,
        declared: dict[str, Schedule] | None,
        store: Store,
        board: StateCache,
        chores: BackgroundTasks,
        metrics: ControllerMetrics,
    ) -> None:
        """Without `declared`, it leaves the declared schedules as they are."""
        self._declared, self._store, self._board, self._chores, self._metrics = declared, store, board, chores, metrics
        self._quiet: dict[str, tuple[int | None, float]] = {}  # The definition that was seen, and when to look again.
        self._outlooks: dict[str, ScheduleStatus] = {}

    def __call__(self, now: float) -> None:
        defined = latest_versions(self._store)
        for name in {*defined, *(self._declared or ())}:
            seen, until = self._quiet.get(name, (None, 0.0))
            if seen != defined.get(name) or now >= until:
                self._chores.start(f"schedule:{name}", partial(self._tend, name, defined.get(name)))
        known = self._outlooks.copy().items()
        self._metrics.schedule_failed.show(
            {(name,): int(bool(o.last_ended and o.last_ended.went_wrong)) for name, o in known}
        )
        self._metrics.schedule_missed.show({(name,): int(each.missed_at or 0) for name, each in known})

    def _tend(self, name: str, version: int | None) -> None:
        if self._declared is not None:
            keep_declared(self._store, name, self._declared.get(name), self._board.now())
        if seen := fire(self._store, self._board, name):
            self._outlooks[name] = seen
            pause = _BUSY_SECONDS if seen.last and seen.last.is_going else _IDLE_SECONDS
            now, due = self._board.now(), seen.next or math.inf
            self._quiet[name] = version, min(now + pause, due if due > now else now + _BUSY_SECONDS)
        else:
            self._outlooks.pop(name, None)
            self._quiet[name] = version, math.inf


def fire(store: Store, board: StateCache, name: str) -> ScheduleStatus | None:
    """Settles the times that are due. None if there is no such schedule."""
    while (schedule := latest_definition(store, name)) and not schedule.is_removed:
        last = last_trigger(store, name)
        is_pending = last and last.verdict == "run" and not read_launch(store, name, last.number)
        if last and is_pending and launch(store, board, name, last).error:
            trouble("schedule_failed", f"{name} could not start; `schedule list` says why.", schedule=name)
        seen = schedule_status(store, schedule)
        busy_since = seen.last.began_at if seen.last and seen.last.is_going else None
        if (firing := decide(schedule, last, busy_since, board.now())) is None:
            return seen
        if trigger_log(store, name).try_append(firing.number, firing):
            _report(name, firing)
    return None


def _report(name: str, firing: Trigger) -> None:
    if firing.verdict == "run":
        event("schedule_fired", f"The schedule {name} is due.", schedule=name, due=firing.due)
    else:
        message = f"The schedule {name} {firing.verdict} {firing.count:,} of its runs."
        trouble("schedule_missed", message, schedule=name, due=firing.due, runs=firing.count)
