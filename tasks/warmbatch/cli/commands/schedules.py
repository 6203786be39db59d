"""`warmbatch schedule add`, `list` and `remove`."""

import re
from contextlib import suppress

from redis import RedisError

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags import recipe_options as recipe
from warmbatch.cli.flags.input_flags import InputFlags, with_input_flags
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import SubmitOptions
from warmbatch.jobs.options import check_options
from warmbatch.recipes.definition.recipe_file import absolute, read_recipe_file
from warmbatch.recipes.definition.spec import NAME
from warmbatch.schedules import definitions
from warmbatch.schedules.copies import local_inputs
from warmbatch.schedules.cron import local_time
from warmbatch.schedules.records import latest_definition
from warmbatch.schedules.status import ScheduleStatus, schedule_status, schedule_statuses
from warmbatch.storage.addresses import is_remote
from warmbatch_worker.errors import Refused, store_errors_refused


@with_input_flags
def add(
    name: recipe.ScheduleName,
    file: recipe.Work,
    *,
    cron: recipe.Cron,
    timezone: recipe.Timezone = "UTC",
    output: recipe.DatedOutput = None,
    overlap: recipe.WhenBusy = "skip",
    catch_up: recipe.CatchUp = 1,
    retention: recipe.Retention = None,
    seed: recipe.ScheduleSeed = None,
    priority: fleet.Priority = None,
    label: fleet.Labels = None,
    replace: recipe.Replace = False,
    model: fleet.JobModel = None,
    revision: fleet.JobRevision = None,
    dtype: fleet.JobDtype = "auto",
    asked: InputFlags,
    max_failed: options.MaxFailed = None,
    shard_rows: options.ShardRows = None,
    deadline: fleet.Deadline = None,
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Have the controller run a recipe or a job at these times. The flags from --model on are for a job."""
    given = (
        locals() | asked.values() | {"labels": fleet.parse_labels(label), "dtype": None if dtype == "auto" else dtype}
    )
    timing = check_options(definitions.Timing, {key: given[key] for key in definitions.Timing.model_fields})
    for_job = {
        key: given[key]
        for key, field in SubmitOptions.model_fields.items()
        if key not in definitions.Timing.model_fields and given.get(key) is not None and given[key] is not field.default
    }
    is_recipe = file.lower().endswith((".yaml", ".yml"))
    schedule = definitions.define(
        timing, read_recipe_file(file) if is_recipe else file if "://" in file else absolute(file), for_job
    )
    connection = Connection(store, broker)
    with store_errors_refused():
        (storage := connection.store).prepare()
        definitions.check_may_change(old := latest_definition(storage, name))
    if old and not old.is_removed and not replace:
        raise Refused(f"There is already a schedule {name}; add --replace, or choose another name.")
    definitions.check_with_files(storage, schedule)
    seen = schedule_status(storage, definitions.put(storage, schedule, old, connection.now()))
    if is_remote(str(storage)) and (local := local_inputs(schedule)):
        print_message(f"The store now has a copy of {', '.join(local)}. For data that changes, give an s3:// address.")
    print_message(f"The schedule {name} is next due at {_time(seen.next, seen)}.")
    with suppress(RedisError):
        if (board := connection.board) and not board.has_controller(board.now()):
            print_message(
                "No controller is running, and only a controller fires schedules; start `warmbatch controller`."
            )


def show(*, json: fleet.Json = False, store: fleet.Store = None, config: options.Config = None) -> None:
    """List the schedules. Each shows its next run, and its last with the outcome."""
    found = schedule_statuses(Connection(store, None).store)
    if json:
        print_json(found)
        return
    if not found:
        print_message("There are no schedules in this store; `warmbatch schedule add` makes one.")
        return
    print_table([["NAME", "CRON", "TIME ZONE", "NEXT", "LAST", "OUTCOME", "RUN OR JOB"], *map(_row, found)])
    for each in found:
        if each.last and each.last.error:
            print_result(f"Last run of {each.name}: {each.last.error}")
        if each.missed_at:
            print_result(f"{each.name} last missed or skipped a run at {_time(each.missed_at, each)}.")


def remove(name: recipe.ScheduleName, store: fleet.Store = None, config: options.Config = None) -> None:
    """Delete a schedule. Its prompt or recipe and its copies of inputs go too; its runs stay, and go on."""
    connection = Connection(store, None)
    old = latest_definition(connection.store, name) if re.fullmatch(NAME, name) else None
    if old:  # One that is removed already may have left something, if that was cut short.
        definitions.check_may_change(old)
        definitions.remove(connection.store, old)
    if not old or old.is_removed:
        raise Refused(f"There is no schedule {name!r}; `warmbatch schedule list` shows them.")
    print_message(f"The schedule {name} is removed.")


def _row(each: ScheduleStatus) -> list[str]:
    last = [_time(each.last.due, each), each.last.outcome, each.last.id or ""] if each.last else ["never", "", ""]
    return [each.name, each.cron, each.timezone, _time(each.next, each), *last]


def _time(moment: float | None, schedule: ScheduleStatus) -> str:
    return "no time" if moment is None else f"{local_time(moment, schedule.timezone):%Y-%m-%d %H:%M %Z}"
