"""The schedules that a file declares, which the controller keeps the store in step with."""

import posixpath
from typing import Any

from msgspec.structs import replace
from pydantic import Field

from warmbatch.fleet.schedules import definitions
from warmbatch.fleet.schedules.checks import new_schedule
from warmbatch.fleet.schedules.copies import local_inputs
from warmbatch.fleet.schedules.options import ScheduleOptions
from warmbatch.fleet.schedules.records import Schedule, latest_definition
from warmbatch.formats.text_files import read_text
from warmbatch.jobs.options import Options, Text
from warmbatch.recipes.definition.recipe_file import parse_recipe_file
from warmbatch.storage import records
from warmbatch.storage.addresses import file_at, is_local
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import ConfigError, YamlFile, at, checked
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_key, spelling


class _DeclaredSchedule(ScheduleOptions):
    recipe: str | None = None  # The recipe is text, since Helm would sort a schema's properties.
    input: Text | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class _SchedulesFile(Options):
    schedules: list[_DeclaredSchedule]


def read_declared(address: str) -> dict[str, Schedule]:
    file = YamlFile(address, read_text(file_at(address)))
    schedules = {}
    with spelling(as_key), file.with_lines():
        for number, declared in enumerate(checked(_SchedulesFile, file.value).schedules):
            with at("schedules", number):
                if declared.name in schedules or (declared.recipe is None) == (declared.input is None):
                    raise Refused("A schedule needs a name of its own, and either `recipe` or `input`.")
                schedules[declared.name] = _schedule_of(declared)
    return schedules


def keep_declared(store: Store, name: str, declared: Schedule | None, now: float) -> None:
    """Make the stored schedule what the file declares. Remove it if it came from the file and is no longer there."""
    old = latest_definition(store, name)
    if declared and not _is_same(declared, old):
        definitions.put(store, declared, old, now)
    elif not declared and old and old.is_declared and not old.is_removed:
        definitions.remove(store, old)


def _schedule_of(declared: _DeclaredSchedule) -> Schedule:
    work = declared.input or parse_recipe_file(f"The recipe of {declared.name}", declared.recipe or "", None)
    schedule = replace(new_schedule(declared, work, _with_parsed_schema(declared.options)), is_declared=True)
    if declared.output and is_local(declared.output) and not posixpath.isabs(declared.output):
        raise ConfigError(f"The fleet cannot write {declared.output}; give an s3:// address or a whole path.", "output")
    if local := local_inputs(schedule):
        raise Refused(f"A declared schedule reads only s3:// addresses, and {local[0]} is none.")
    return schedule


def _is_same(declared: Schedule, stored: Schedule | None) -> bool:
    """Compare the two as they are stored, since the order of a schema's properties matters."""
    if stored is None:
        return False
    return records.encode(replace(declared, since=stored.since, version=stored.version)) == records.encode(stored)


def _with_parsed_schema(options: dict[str, Any]) -> dict[str, Any]:
    schema = options.get("json_schema")
    return options | {"json_schema": YamlFile("json_schema", schema).value} if isinstance(schema, str) else options
