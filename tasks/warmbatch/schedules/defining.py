"""Checks schedules and keeps them in the store: those that a user adds, and those that a file declares."""

import posixpath
import shutil
import time
from itertools import islice
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import AfterValidator, Field

from warmbatch.addresses import file_at, is_remote, names_folder
from warmbatch.fleet.options import RunOptions, SubmitOptions
from warmbatch.fleet.submitting import check_fleet_output
from warmbatch.formats.lines import read_text
from warmbatch.jobs import records
from warmbatch.jobs.inputs import open_input, table_files
from warmbatch.jobs.options import Options, Text, check_options
from warmbatch.recipes.occasion import Occasion, is_dated
from warmbatch.recipes.records import FORMAT
from warmbatch.recipes.script import Script, parse_script
from warmbatch.recipes.spec import Name
from warmbatch.recipes.yaml_file import YamlFile, at, checked
from warmbatch.schedules.cron import check_cron, check_timezone, due_times
from warmbatch.schedules.launching import job_options
from warmbatch.schedules.records import Overlap, Schedule, latest_definition
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch.tables.asker import Asker
from warmbatch_worker.cache import digest_of
from warmbatch_worker.errors import Refused

_OWN_OPTIONS = ("seed", "output", "priority", "labels", "retention", "idempotency_key")


class Timing(RunOptions):
    name: Name
    cron: Annotated[str, AfterValidator(check_cron)]
    timezone: Annotated[str, AfterValidator(check_timezone)] = "UTC"
    overlap: Overlap = "skip"
    catch_up: Annotated[int, Field(ge=0, le=100)] = 1


class _Declared(Timing):
    recipe: str | None = None  # As text, since Helm would sort a schema's properties.
    input: Text | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class _Declarations(Options):
    schedules: list[_Declared]


def define(timing: Timing, work: Script | str, options: dict[str, Any]) -> Schedule:
    """`work` is a recipe, or a job's input. It checks all that needs no file."""
    script, input = (work, None) if isinstance(work, Script) else (None, work)
    values = {name: getattr(timing, name) for name in Timing.model_fields}
    values["seed"] = (script.recipe.seed if script else 0) if timing.seed is None else timing.seed
    schedule = Schedule(FORMAT, **values, script=script, input=input, options=options)
    occasions = _coming(schedule)
    outputs = [occasion.path(timing.output) for occasion in occasions if timing.output]
    if outputs and not is_remote(outputs[0]):
        raise Refused(f"The fleet cannot write {timing.output}; give an s3:// address, or leave the output out.")
    if not script:
        _check_job(schedule, occasions[0])
        return schedule
    if options:
        raise Refused(f"The option {next(iter(options))} is for a job; a recipe has its settings in its file.")
    if timing.overlap == "allow":
        raise Refused("A recipe's runs go one at a time, so that each knows the last; let overlap be skip or wait.")
    if len(set(outputs)) < len(outputs):
        raise Refused("Each run needs a folder of its own; put {{ run.date }} or {{ run.stamp }} in the output.")
    from warmbatch.recipes.loading import check_script

    check_script(script, occasions[0])
    return schedule


def check_with_files(schedule: Schedule) -> None:
    """As the next run would. An input whose path has a date may not be there yet."""
    from warmbatch.recipes.dataset import dataset_folder
    from warmbatch.recipes.loading import load

    occasion = _coming(schedule)[0]
    output = schedule.output and occasion.path(schedule.output)
    if schedule.script:
        if output:
            dataset_folder(output).check_writable("--output")
        if not any(map(is_dated, schedule.script.addresses.values())):
            with load(schedule.script, occasion):
                return
    elif schedule.input:
        options = job_options(schedule, occasion)
        check_fleet_output(output, occasion.path(schedule.input), options.is_table)
        if not is_dated(schedule.input):
            with open_input(schedule.input, options, options.model):
                return


def local_inputs(schedule: Schedule) -> list[str]:
    addresses = schedule.script.addresses.values() if schedule.script else [schedule.input or ""]
    return [address for address in addresses if not is_remote(address)]


def with_inputs_copied(store: Store, schedule: Schedule) -> Schedule:
    """For a store in a bucket, whose controllers cannot see this machine's files."""
    copies = {address: _copy(store, schedule.name, address) for address in local_inputs(schedule)}
    if script := schedule.script:
        addresses = {path: copies.get(address, address) for path, address in script.addresses.items()}
        return replace(schedule, script=replace(script, addresses=addresses))
    return replace(schedule, input=copies.get(schedule.input or "", schedule.input))


def check_may_change(old: Schedule | None) -> None:
    if old and not old.is_removed and old.is_declared:
        raise Refused(f"The schedule {old.name} is declared in the chart's values or --schedules; change it there.")


def put(store: Store, schedule: Schedule, old: Schedule | None, now: float) -> Schedule:
    """With the same times as before, a run that has just fallen due is not lost."""
    is_timed_alike = old and not old.is_removed and (old.cron, old.timezone) == (schedule.cron, schedule.timezone)
    new = replace(schedule, since=old.since if old and is_timed_alike else now, version=old.version + 1 if old else 0)
    if not records.write(store, keys.entry(keys.schedule(new.name), new.version), new):
        raise Refused(f"The schedule {new.name} has just been changed by another; look at it, and try again.")
    return new


def remove(store: Store, old: Schedule, now: float) -> None:
    put(store, replace(old, is_removed=True), old, now)
    store.delete_all(keys.schedule_files(old.name))


def read_declared(address: str) -> dict[str, Schedule]:
    file, schedules = YamlFile(address, read_text(file_at(address))), {}
    with file.with_lines():
        for number, each in enumerate(checked(_Declarations, file.value).schedules):
            with at("schedules", number):
                if each.name in schedules or (each.recipe is None) == (each.input is None):
                    raise Refused("A schedule needs a name of its own, and either `recipe` or `input`.")
                work = each.input or parse_script(f"The recipe of {each.name}", each.recipe or "", None)
                schedules[each.name] = replace(define(each, work, _with_schema(each.options)), is_declared=True)
                if local := local_inputs(schedules[each.name]):
                    raise Refused(f"A declared schedule reads only s3:// addresses, and {local[0]} is none.")
    return schedules


def keep_declared(store: Store, name: str, declared: Schedule | None, now: float) -> None:
    old = latest_definition(store, name)
    if declared and not _is_same(declared, old):
        put(store, declared, old, now)
    elif not declared and old and old.is_declared and not old.is_removed:
        remove(store, old, now)


def _is_same(declared: Schedule, stored: Schedule | None) -> bool:
    return stored is not None and records.encode(declared) == records.encode(replace(stored, since=0.0, version=0))


def _coming(schedule: Schedule) -> list[Occasion]:
    return [schedule.occasion(due) for due in islice(due_times(schedule.cron, schedule.timezone, time.time()), 100)]


def _check_job(schedule: Schedule, occasion: Occasion) -> None:
    if own := next((name for name in _OWN_OPTIONS if name in schedule.options), None):
        raise Refused(f"The schedule decides a job's {own}; take it out of the options.")
    check_options(SubmitOptions, schedule.options)
    occasion.path(schedule.input or "")
    if question := job_options(schedule, occasion).question():
        Asker(question)


def _with_schema(options: dict[str, Any]) -> dict[str, Any]:
    schema = options.get("json_schema")
    return options | {"json_schema": YamlFile("json_schema", schema).value} if isinstance(schema, str) else options


def _copy(store: Store, name: str, address: str) -> str:
    if is_dated(address):
        raise Refused(f"The controller cannot see {address} on this machine; give an s3:// address.")
    folder, files = f"{keys.schedule_files(name)}{digest_of(address)[:12]}/", table_files(address)
    store.delete_all(folder)
    copy = f"{store}{folder}" + ("" if names_folder(address) else posixpath.basename(address))
    for path, file in files:
        with file.open() as source, file_at(copy + path).replace_whole("--store") as target:
            shutil.copyfileobj(source, target)
    return copy
