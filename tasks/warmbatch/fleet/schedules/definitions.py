"""Stores and removes the definitions of schedules, with their copies of local inputs."""

import time

from msgspec.structs import replace

from warmbatch.fleet.schedules.copies import delete_copies, stored_copies, with_inputs_copied
from warmbatch.fleet.schedules.policy import next_due
from warmbatch.fleet.schedules.records import (
    Schedule,
    definition_log,
    is_unlaunched,
    last_trigger,
)
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused


def check_may_change(old: Schedule | None) -> None:
    if old and not old.is_removed and old.is_declared:
        raise Refused(f"The schedule {old.name} is declared in the chart's values or --schedules; change it there.")


def put(store: Store, schedule: Schedule, old: Schedule | None, now: float) -> Schedule:
    """Make this the definition in force. Until that one write has succeeded, the old one and its copies are untouched.

    With the same times as before, a run that has just fallen due is not lost.
    """
    since = now
    if old and not old.is_removed and (old.cron, old.timezone) == (schedule.cron, schedule.timezone):
        since = old.since
    new = replace(schedule, since=since, version=old.version + 1 if old else 0)
    began = time.monotonic()
    earlier_copies = stored_copies(store, new.name)
    if is_remote(str(store)):
        new = with_inputs_copied(store, new)
    _append(store, new)
    if not (old and _may_be_starting(store, old, now + time.monotonic() - began)):
        delete_copies(store, earlier_copies, unless_read_by=[new])
    return new


def remove(store: Store, old: Schedule) -> None:
    """Leave only a tombstone, without the prompt, recipe, input or copies of any definition. It may be repeated."""
    tombstone = replace(
        old, is_removed=True, recipe_file=None, input=None, options={}, output=None, labels={}, version=old.version + 1
    )
    log = definition_log(store, old.name)
    earlier_versions = log.numbers()
    earlier_copies = stored_copies(store, old.name)
    _append(store, tombstone)
    for version in earlier_versions:
        log.delete(version)
    delete_copies(store, earlier_copies, unless_read_by=[])


def _append(store: Store, schedule: Schedule) -> None:
    log = definition_log(store, schedule.name)
    # The log is listed too, since a removal frees the numbers before its own.
    if log.next_number() > schedule.version or not log.try_append(schedule.version, schedule):
        raise Refused(
            f"The schedule {schedule.name} has just been changed by another process; look at it, and try again."
        )


def _may_be_starting(store: Store, schedule: Schedule, now: float) -> bool:
    """Return whether a controller may be reading this definition's inputs, or about to."""
    last = last_trigger(store, schedule.name)
    if last and is_unlaunched(store, schedule.name, last):
        return True
    due = next_due(schedule, last)
    return due is not None and due <= now
