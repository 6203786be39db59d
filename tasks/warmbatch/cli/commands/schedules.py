"""`warmbatch schedule add`, `list`, `run` and `remove`."""

from typing import Annotated

from warmbatch.cli.flags.common import FleetFlags, Json, StoreFlags
from warmbatch.cli.flags.generator import Without
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.schedules.cron import local_time
from warmbatch.fleet.schedules.management import add_schedule, remove_schedule, run_schedule
from warmbatch.fleet.schedules.options import DECIDED_BY_SCHEDULE, ScheduleOptions
from warmbatch.fleet.schedules.status import ScheduleStatus, schedule_statuses
from warmbatch_worker.options import Option

_ScheduleName = Annotated[str, Option("The schedule's name.", metavar="NAME", is_argument=True)]


def add(
    options: ScheduleOptions,
    file: Annotated[
        str, Option("A recipe (.yaml), or the input of a job as for `submit`.", metavar="FILE", is_argument=True)
    ],
    *,
    replace: Annotated[bool, Option("Change a schedule that exists.")] = False,
    job_options: Annotated[SubmitOptions, Without(*DECIDED_BY_SCHEDULE)],
    fleet: FleetFlags,
) -> None:
    """Have the controller run a recipe or a job at these times. Only a job takes the flags after the first group."""
    added = add_schedule(fleet.connection(), file, options, job_options, replace=replace)
    if added.copied_inputs:
        copies = ", ".join(added.copied_inputs)
        print_message(f"The store now has a copy of {copies}. For data that changes, give an s3:// address.")
    print_message(f"The schedule {options.name} is next due at {_time(added.status.next, added.status)}.")
    if added.lacks_controller:
        print_message("No controller is running, and only a controller fires schedules; start `warmbatch controller`.")


def show(*, json: Json = False, fleet: StoreFlags) -> None:
    """List the schedules. Each shows its next run, and its last with the outcome."""
    schedules = schedule_statuses(fleet.connection().store)
    if json:
        print_json(schedules)
        return
    if not schedules:
        print_message("There are no schedules in this store; `warmbatch schedule add` makes one.")
        return
    print_table([["NAME", "CRON", "TIME ZONE", "NEXT", "LAST", "OUTCOME", "RUN OR JOB"], *map(_row, schedules)])
    for each in schedules:
        if each.last and each.last.error:
            print_result(f"Last run of {each.name}: {each.last.error}")
        if each.missed_at:
            print_result(f"{each.name} last missed or skipped a run at {_time(each.missed_at, each)}.")


def run(
    name: _ScheduleName,
    *,
    output: Annotated[
        str | None, Option("Replaces the schedule's output, for this run.", metavar="ADDRESS", flags=("-o", "--output"))
    ] = None,
    fleet: FleetFlags,
) -> None:
    """Fire a schedule now, and print the id of its run or job. Its due times stay as they are."""
    launched = run_schedule(fleet.connection(), name, output)
    if started := launched.run or launched.job:
        print_result(started)
        command = "recipe status" if launched.run else "status"
        print_message(f"The schedule {name} is fired; `warmbatch {command} {started}` shows how it goes.")
    else:
        print_message(f"The input of {name} has no new rows, so nothing was started.")


def remove(name: _ScheduleName, *, fleet: StoreFlags) -> None:
    """Delete a schedule. Its prompt or recipe and its copies of inputs go too; its runs stay, and go on."""
    remove_schedule(fleet.connection().store, name)
    print_message(f"The schedule {name} is removed.")


def _row(each: ScheduleStatus) -> list[str]:
    last = [_time(each.last.due, each), each.last.outcome, each.last.id or ""] if each.last else ["never", "", ""]
    return [each.name, each.cron, each.timezone, _time(each.next, each), *last]


def _time(moment: float | None, schedule: ScheduleStatus) -> str:
    return "no time" if moment is None else f"{local_time(moment, schedule.timezone):%Y-%m-%d %H:%M %Z}"
