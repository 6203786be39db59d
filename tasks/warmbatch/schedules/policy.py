"""Decides what becomes of a schedule's next due time."""

from collections import deque
from itertools import takewhile

from warmbatch.schedules.cron import due_times
from warmbatch.schedules.records import Schedule, Trigger

LATE_SECONDS = 600  # After that, a run counts as catching up.


def next_due(schedule: Schedule, last: Trigger | None) -> int | None:
    return next(due_times(schedule.cron, schedule.timezone, _settled_until(schedule, last)), None)


def decide(schedule: Schedule, last: Trigger | None, busy_since: float | None, now: float) -> Trigger | None:
    """`busy_since` is when the latest run began, if it is still going. None means that it is not yet time."""
    dues = takewhile(
        lambda due: due <= now, due_times(schedule.cron, schedule.timezone, _settled_until(schedule, last))
    )
    latest = deque(enumerate(dues, 1), max(1, schedule.catch_up) + 1)  # With one more than may run.
    if not latest:
        return None
    number, last_run = (last.number + 1, last.latest_run) if last else (0, None)
    if not schedule.catch_up and now - latest[-1][1] > LATE_SECONDS:
        return Trigger(number, latest[-1][1], "missed", now, schedule.version, latest[-1][0], last_run, now)
    count, due = latest[0]
    if len(latest) == latest.maxlen:
        return Trigger(number, due, "missed", now, schedule.version, count, last_run, now)
    if busy_since is None or schedule.overlap == "allow":
        return Trigger(number, due, "run", now, schedule.version, 1, last_run, last.missed_at if last else 0.0)
    if schedule.overlap == "skip" and due > busy_since:  # One that was already due is being caught up, and waits.
        return Trigger(number, due, "skipped", now, schedule.version, 1, last_run, now)
    return None


def _settled_until(schedule: Schedule, last: Trigger | None) -> float:
    return max(schedule.since, last.due if last else 0)
