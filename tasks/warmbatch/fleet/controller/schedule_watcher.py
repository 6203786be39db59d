"""Fires the schedules that are due, for the controller."""

import math
from functools import partial

from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.schedules.declared import keep_declared
from warmbatch.fleet.schedules.firing import fire
from warmbatch.fleet.schedules.launching import launch, record_failure
from warmbatch.fleet.schedules.records import (
    Launch,
    Schedule,
    Trigger,
    latest_versions,
)
from warmbatch.fleet.schedules.status import ScheduleStatus
from warmbatch.fleet.user_work.sandbox import OverLimit, Sandbox
from warmbatch.storage.store.base import Store

_IDLE_SECONDS = 300.0  # Any schedule is checked at least this often.


class ScheduleWatcher:
    def __init__(
        self,
        store: Store,
        cache: StateCache,
        background: BackgroundTasks,
        sandbox: Sandbox,
        metrics: ControllerMetrics,
        *,
        declared: dict[str, Schedule] | None,
        poll_seconds: float,
    ) -> None:
        """Without `declared`, it leaves the declared schedules as they are."""
        self._declared = declared
        self._store = store
        self._cache = cache
        self._background = background
        self._sandbox = sandbox
        self._metrics = metrics
        self._poll_seconds = poll_seconds  # A schedule whose run is going is checked this often.
        self._next_check: dict[str, tuple[int | None, float]] = {}  # The version last seen, and when to check again.
        self._statuses: dict[str, ScheduleStatus] = {}

    def reconcile(self, now: float) -> None:
        """Start a background task for each schedule that has changed or is due for a check."""
        defined = latest_versions(self._store)
        for name in {*defined, *(self._declared or ())}:
            seen_version, until = self._next_check.get(name, (None, 0.0))
            if seen_version != defined.get(name) or now >= until:
                self._background.start(
                    f"schedule:{name}", partial(self._check, name, defined.get(name)), may_be_slow=True
                )
        known = self._statuses.copy().items()
        self._metrics.schedule_failed.show(
            {(name,): int(bool(each.last_ended and each.last_ended.went_wrong)) for name, each in known}
        )
        self._metrics.schedule_missed.show({(name,): int(each.missed_at or 0) for name, each in known})

    def _check(self, name: str, version: int | None) -> None:
        if self._declared is not None:
            keep_declared(self._store, name, self._declared.get(name), self._cache.now())
        if status := fire(self._store, self._cache, name, self._launch):
            self._statuses[name] = status
            pause = self._poll_seconds if status.last and status.last.is_going else _IDLE_SECONDS
            now = self._cache.now()
            due = status.next or math.inf
            self._next_check[name] = version, min(now + pause, due if due > now else now + self._poll_seconds)
        else:
            self._statuses.pop(name, None)
            self._next_check[name] = version, math.inf

    def _launch(self, store: Store, cache: StateCache, name: str, trigger: Trigger) -> Launch:
        try:
            return self._sandbox.call(f"{name}-{trigger.number}", partial(launch, name=name, trigger=trigger))
        except OverLimit as error:
            return record_failure(store, name, trigger, str(error))
