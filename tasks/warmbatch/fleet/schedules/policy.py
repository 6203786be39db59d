"""Decides what becomes of a schedule's next due time."""

from collections import deque
from functools import partial
from itertools import takewhile

from warmbatch.fleet.schedules.cron import due_times
from warmbatch.fleet.schedules.records import Decision, Schedule, Trigger

LATE_SECONDS = 600  # After that, a run counts as catching up.


def next_due(schedule: Schedule, last: Trigger | None) -> int | None:
    return next(due_times(schedule.cron, schedule.timezone, _settled_until(schedule, last)), None)


def decide(schedule: Schedule, last: Trigger | None, busy_since: float | None, now: float) -> Trigger | None:
    """Return the next entry of the schedule's log, or None if nothing can be decided yet.

    `busy_since` is when the latest run began, if it is still going.
    """
    trigger = partial(next_trigger, schedule, last, now=now)
    coming = due_times(schedule.cron, schedule.timezone, _settled_until(schedule, last))
    may_run = max(1, schedule.catch_up)
    # These are the due times that may still run and the one before them, each with the count of times up to it.
    latest = deque(enumerate(takewhile(lambda due: due <= now, coming), 1), maxlen=may_run + 1)
    if not latest:
        return None
    count, due = latest[-1]
    if not schedule.catch_up and now - due > LATE_SECONDS:
        return trigger("missed", due, count)
    count, due = latest[0]
    if len(latest) > may_run:
        return trigger("missed", due, count)
    if busy_since is None or schedule.overlap == "allow":
        return trigger("run", due)
    if schedule.overlap == "skip" and due > busy_since:  # One that was already due is being caught up, and waits.
        return trigger("skipped", due)
    return None


def next_trigger(
    schedule: Schedule,
    last: Trigger | None,
    decision: Decision,
    due: int,
    count: int = 1,
    *,
    now: float,
    output: str | None = None,
) -> Trigger:
    missed_before = last.missed_at if last else 0.0
    return Trigger(
        number=last.number + 1 if last else 0,
        due=due,
        decision=decision,
        at=now,
        version=schedule.version,
        count=count,
        last_run=last.latest_run if last else None,
        missed_at=missed_before if decision == "run" else now,
        output=output,
    )


def _settled_until(schedule: Schedule, last: Trigger | None) -> float:
    return max(schedule.since, last.due if last else 0)
