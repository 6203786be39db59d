"""Checks schedules and keeps them in the store: those that a user adds, and those that a file declares."""

import time
from itertools import islice
from typing import Any

from msgspec.structs import replace
from pydantic import Field

from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.submission import check_fleet_output
from warmbatch.formats.text_files import read_text
from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import Options, Text, check_options
from warmbatch.recipes.definition.recipe_file import RecipeFile, parse_recipe_file
from warmbatch.recipes.state.records import FORMAT
from warmbatch.recipes.state.run_context import RunContext, is_dated
from warmbatch.schedules.copies import delete_copies, local_inputs, stored_copies, with_inputs_copied
from warmbatch.schedules.cron import due_times
from warmbatch.schedules.launching import job_options
from warmbatch.schedules.options import DECIDED_BY_SCHEDULE, ScheduleOptions
from warmbatch.schedules.policy import next_due
from warmbatch.schedules.records import Schedule, definition_log, last_trigger, latest_definition, read_launch
from warmbatch.storage import records
from warmbatch.storage.addresses import file_at, is_remote
from warmbatch.storage.overwrites import Named, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import YamlFile, at, checked
from warmbatch_worker.errors import Refused


class _Declared(ScheduleOptions):
    recipe: str | None = None  # As text, since Helm would sort a schema's properties.
    input: Text | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class _Declarations(Options):
    schedules: list[_Declared]


def define(timing: ScheduleOptions, work: RecipeFile | str, options: dict[str, Any]) -> Schedule:
    """`work` is a recipe, or a job's input. It checks all that needs no file."""
    script, input = (work, None) if isinstance(work, RecipeFile) else (None, work)
    values = timing.model_dump(include=set(ScheduleOptions.model_fields))
    values["seed"] = (script.recipe.seed if script else 0) if timing.seed is None else timing.seed
    schedule = Schedule(FORMAT, **values, script=script, input=input, options=options)
    occasions = _coming(schedule)
    outputs = [occasion.path(timing.output) for occasion in occasions if timing.output]
    if outputs and not is_remote(outputs[0]):
        raise Refused(f"The fleet cannot write {timing.output}; give an s3:// address, or leave the output out.")
    if not script:
        _check_job(schedule, occasions[0])
        if options.get("limit") and not is_dated(input or "") and len(set(outputs)) < len(outputs):
            raise Refused(
                "Each run takes other rows, and would overwrite the last one's; put {{ run.date }} or {{ run.stamp }} "
                "in the output."
            )
        return schedule
    if options:
        raise Refused(f"The option {next(iter(options))} is for a job; a recipe has its settings in its file.")
    if timing.overlap == "allow":
        raise Refused("A recipe's runs go one at a time, so that each knows the last; let overlap be skip or wait.")
    if len(set(outputs)) < len(outputs):
        raise Refused("Each run needs a folder of its own; put {{ run.date }} or {{ run.stamp }} in the output.")
    from warmbatch.recipes.definition.loading import check_without_tables

    check_without_tables(script, occasions[0])
    return schedule


def check_with_files(store: Store, schedule: Schedule) -> None:
    """As the next run would. An input whose path has a date may not be there yet."""
    from warmbatch.recipes.definition.loading import files_read, load
    from warmbatch.recipes.runs.dataset import dataset_folder

    occasion = _coming(schedule)[0]
    output = schedule.output and occasion.path(schedule.output)
    if schedule.script:
        if output:
            check_overwrites([Named("--output", output)], files_read(schedule.script, occasion), str(store))
            dataset_folder(output).check_writable("--output")
        if not any(map(is_dated, schedule.script.addresses.values())):
            with load(schedule.script, occasion):
                return
    elif schedule.input:
        options = job_options(schedule, occasion)
        check_fleet_output(store, output, occasion.path(schedule.input), format_for_options(options))
        if not is_dated(schedule.input):
            with open_input(schedule.input, options, options.model):
                return


def check_may_change(old: Schedule | None) -> None:
    if old and not old.is_removed and old.is_declared:
        raise Refused(f"The schedule {old.name} is declared in the chart's values or --schedules; change it there.")


def put(store: Store, schedule: Schedule, old: Schedule | None, now: float) -> Schedule:
    """Make this the definition in force. Until that one write has succeeded, the old one and its copies are untouched.

    With the same times as before, a run that has just fallen due is not lost.
    """
    is_timed_alike = old and not old.is_removed and (old.cron, old.timezone) == (schedule.cron, schedule.timezone)
    new = replace(schedule, since=old.since if old and is_timed_alike else now, version=old.version + 1 if old else 0)
    began, earlier_copies = time.monotonic(), stored_copies(store, new.name)
    if is_remote(str(store)):
        new = with_inputs_copied(store, new)
    _append(store, new)
    if not (old and _may_be_starting(store, old, now + time.monotonic() - began)):
        delete_copies(store, earlier_copies, unless_read_by=[new])
    return new


def remove(store: Store, old: Schedule) -> None:
    """Leave only a mark, without the prompt, recipe, input or copies of any definition. It may be repeated."""
    mark = replace(
        old, is_removed=True, script=None, input=None, options={}, output=None, labels={}, version=old.version + 1
    )
    log = definition_log(store, old.name)
    earlier_versions = log.numbers()
    earlier_copies = stored_copies(store, old.name)
    _append(store, mark)
    for version in earlier_versions:
        log.delete(version)
    delete_copies(store, earlier_copies, unless_read_by=[])


def _append(store: Store, schedule: Schedule) -> None:
    log = definition_log(store, schedule.name)
    # The list is read too, since a removal frees the numbers before its own.
    if log.next_number() > schedule.version or not log.try_append(schedule.version, schedule):
        raise Refused(f"The schedule {schedule.name} has just been changed by another; look at it, and try again.")


def _may_be_starting(store: Store, schedule: Schedule, now: float) -> bool:
    """Return whether a controller may be reading this definition's inputs, or about to."""
    last = last_trigger(store, schedule.name)
    if last and last.verdict == "run" and not read_launch(store, schedule.name, last.number):
        return True
    due = next_due(schedule, last)
    return due is not None and due <= now


def read_declared(address: str) -> dict[str, Schedule]:
    file, schedules = YamlFile(address, read_text(file_at(address))), {}
    with file.with_lines():
        for number, each in enumerate(checked(_Declarations, file.value).schedules):
            with at("schedules", number):
                if each.name in schedules or (each.recipe is None) == (each.input is None):
                    raise Refused("A schedule needs a name of its own, and either `recipe` or `input`.")
                work = each.input or parse_recipe_file(f"The recipe of {each.name}", each.recipe or "", None)
                schedules[each.name] = replace(define(each, work, _with_schema(each.options)), is_declared=True)
                if local := local_inputs(schedules[each.name]):
                    raise Refused(f"A declared schedule reads only s3:// addresses, and {local[0]} is none.")
    return schedules


def keep_declared(store: Store, name: str, declared: Schedule | None, now: float) -> None:
    old = latest_definition(store, name)
    if declared and not _is_same(declared, old):
        put(store, declared, old, now)
    elif not declared and old and old.is_declared and not old.is_removed:
        remove(store, old)


def _is_same(declared: Schedule, stored: Schedule | None) -> bool:
    return stored is not None and records.encode(declared) == records.encode(replace(stored, since=0.0, version=0))


def _coming(schedule: Schedule) -> list[RunContext]:
    return [schedule.occasion(due) for due in islice(due_times(schedule.cron, schedule.timezone, time.time()), 100)]


def _check_job(schedule: Schedule, occasion: RunContext) -> None:
    if own := next((name for name in DECIDED_BY_SCHEDULE if name in schedule.options), None):
        raise Refused(f"The schedule decides a job's {own}; take it out of the options.")
    check_options(SubmitOptions, schedule.options)
    occasion.path(schedule.input or "")
    options = job_options(schedule, occasion)
    format_for_options(options).check_options(options)


def _with_schema(options: dict[str, Any]) -> dict[str, Any]:
    schema = options.get("json_schema")
    return options | {"json_schema": YamlFile("json_schema", schema).value} if isinstance(schema, str) else options
