"""Adds, fires and removes a schedule for a user."""

from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError

from warmbatch.errors import store_errors_refused
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.schedules import checks, definitions
from warmbatch.fleet.schedules.copies import local_inputs
from warmbatch.fleet.schedules.firing import fire_now
from warmbatch.fleet.schedules.options import ScheduleOptions
from warmbatch.fleet.schedules.records import Launch, latest_definition
from warmbatch.fleet.schedules.status import ScheduleStatus, schedule_status
from warmbatch.recipes.definition.recipe_file import RecipeFile, absolute, read_recipe_file
from warmbatch.recipes.state.names import is_valid_name
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


@dataclass(frozen=True)
class AddedSchedule:
    status: ScheduleStatus
    copied_inputs: list[str]  # The local files of which the store now has a copy.
    lacks_controller: bool


def add_schedule(
    connection: Connection, file: str, options: ScheduleOptions, job_options: SubmitOptions, *, replace: bool
) -> AddedSchedule:
    """Check and store a schedule. `file` is a recipe if it is YAML, and else a job's input."""
    schedule = checks.new_schedule(options, _read_work(file), job_options.model_dump(exclude_defaults=True))
    store = connection.prepared_store()
    with store_errors_refused():
        old = latest_definition(store, options.name)
    definitions.check_may_change(old)
    if old and not old.is_removed and not replace:
        raise Refused(
            f"There is already a schedule {options.name}; add {option_name('replace')}, or choose another name."
        )
    checks.check_with_files(store, schedule)
    stored = definitions.put(store, schedule, old, connection.now())
    return AddedSchedule(
        status=schedule_status(store, stored),
        copied_inputs=local_inputs(schedule) if is_remote(str(store)) else [],
        lacks_controller=_lacks_controller(connection),
    )


def remove_schedule(store: Store, name: str) -> None:
    old = latest_definition(store, name) if is_valid_name(name) else None
    if old:  # One that is removed already may have left something, if that was cut short.
        definitions.check_may_change(old)
        definitions.remove(store, old)
    if not old or old.is_removed:
        raise _no_such_schedule(name)


def run_schedule(connection: Connection, name: str, output: str | None) -> Launch:
    """Start a run now, and return what was started."""
    with connection.submitting() as (store, cache):
        schedule = latest_definition(store, name) if is_valid_name(name) else None
        if not schedule or schedule.is_removed:
            raise _no_such_schedule(name)
        launched = fire_now(store, cache, schedule, checks.absolute_output(output))
    if launched.error:
        raise Refused(launched.error)
    return launched


def _no_such_schedule(name: str) -> Refused:
    return Refused(f"There is no schedule {name!r}; `warmbatch schedule list` shows them.")


def _read_work(file: str) -> RecipeFile | str:
    if file.lower().endswith((".yaml", ".yml")):
        return read_recipe_file(file)
    return file if "://" in file else absolute(file)


def _lacks_controller(connection: Connection) -> bool:
    """Return whether Redis says that no controller is running. Without Redis, nobody knows."""
    with suppress(RedisError):
        if cache := connection.cache:
            return not cache.has_controller(cache.now())
    return False
