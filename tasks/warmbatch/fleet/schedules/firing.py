"""Fires a schedule: at its due times, or at once for a user."""

from collections.abc import Callable, Iterator
from itertools import islice

from warmbatch.fleet.events import log_event, log_warning
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.schedules.checks import check_output, needs_own_output
from warmbatch.fleet.schedules.launching import launch
from warmbatch.fleet.schedules.policy import decide, next_due, next_trigger
from warmbatch.fleet.schedules.records import (
    Launch,
    Schedule,
    Trigger,
    definition_log,
    is_unlaunched,
    last_trigger,
    latest_definition,
    read_launch,
    trigger_log,
)
from warmbatch.fleet.schedules.status import ScheduleStatus, schedule_status
from warmbatch.storage.addresses import overlap
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

Launcher = Callable[[Store, StateCache, str, Trigger], Launch]

_OUTPUTS_COMPARED = 100


def fire(store: Store, cache: StateCache, name: str, launch: Launcher = launch) -> ScheduleStatus | None:
    """Decide and launch every time that is due. Return the status, or None if there is no such schedule."""
    while (schedule := latest_definition(store, name)) and not schedule.is_removed:
        last = last_trigger(store, name)
        if last and is_unlaunched(store, name, last) and launch(store, cache, name, last).error:
            log_warning("schedule_failed", f"{name} could not start; `schedule list` says why.", schedule=name)
        status = schedule_status(store, schedule)
        busy_since = status.last.began_at if status.last and status.last.is_going else None
        if (trigger := decide(schedule, last, busy_since, cache.now())) is None:
            return status
        if trigger_log(store, name).try_append(trigger.number, trigger):
            _report(name, trigger)
    return None


def fire_now(store: Store, cache: StateCache, schedule: Schedule, output: str | None) -> Launch:
    """Start a run as if it were due now. `output` replaces the schedule's own."""
    name = schedule.name
    fire(store, cache, name)  # A time that is due already must not get lost behind this one.
    last = last_trigger(store, name)
    going = schedule_status(store, schedule).last
    if going and going.is_going and schedule.overlap != "allow":
        raise Refused(f"The last run of {name}, {going.id or 'which is starting'}, is still going; wait or cancel it.")
    now = cache.now()
    due = max(int(now), last.due + 1 if last else 0)
    trigger = next_trigger(schedule, last, "run", due, now=now, output=output)
    if address := schedule.output_of(trigger):
        check_output(store, schedule, schedule.run_context(trigger.due), address)
        taken = _other_outputs(store, schedule, trigger) if needs_own_output(schedule) else ()
        if any(overlap(address, each) for each in taken):
            raise Refused(f"Another run of {name} has the output {address}; give this one {option_name('output')}.")
    if not trigger_log(store, name).try_append(trigger.number, trigger):
        raise Refused(
            f"The schedule {name} has just been fired by another process; `warmbatch schedule list` shows that run."
        )
    return launch(store, cache, name, trigger)


def _other_outputs(store: Store, schedule: Schedule, trigger: Trigger) -> Iterator[str]:
    """Yield the outputs of the next run that is due, and of the latest ones that started."""
    if (due := next_due(schedule, trigger)) and (coming := schedule.output_address(schedule.run_context(due))):
        yield coming
    for earlier in islice(_earlier_runs(store, schedule.name, trigger), _OUTPUTS_COMPARED):
        definition = definition_log(store, schedule.name).get(earlier.version)
        launched = read_launch(store, schedule.name, earlier.number)
        if definition and launched and (launched.job or launched.run) and (output := definition.output_of(earlier)):
            yield output


def _earlier_runs(store: Store, name: str, trigger: Trigger) -> Iterator[Trigger]:
    while trigger.last_run is not None:
        trigger = trigger_log(store, name).require(trigger.last_run)
        yield trigger


def _report(name: str, trigger: Trigger) -> None:
    if trigger.decision == "run":
        log_event("schedule_fired", f"The schedule {name} is due.", schedule=name, due=trigger.due)
    else:
        message = f"The schedule {name} {trigger.decision} {trigger.count:,} of its runs."
        log_warning("schedule_missed", message, schedule=name, due=trigger.due, runs=trigger.count)
