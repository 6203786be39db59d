"""Starts the run or the job of a due time. Doing it again, or twice at once, starts no second one."""

import json
from typing import Any

from msgspec.structs import replace

from warmbatch.errors import NoRowsLeft, safe_message
from warmbatch.fleet.controller.recipe_runs import order_run
from warmbatch.fleet.events import raise_if_passing
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.submission import submit
from warmbatch.formats.table.templates import Template
from warmbatch.jobs.create.idempotency import job_under
from warmbatch.jobs.options import check_options
from warmbatch.jobs.records import Manifest
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.records import StoredRunOptions
from warmbatch.recipes.state.run_context import RUN, RunContext
from warmbatch.schedules.records import Launch, Schedule, Trigger, definition_log, launch_log, read_launch
from warmbatch.storage import keys, records
from warmbatch.storage.overwrites import Named, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup_cache import digest_of


def launch(store: Store, board: StateCache, name: str, firing: Trigger) -> Launch:
    before = read_launch(store, name, firing.last_run) or Launch()
    unchanged, key = Launch(input=before.input, offset=before.offset), f"schedule:{name}:{firing.due}"
    try:
        schedule = definition_log(store, name).get(firing.version)
        if schedule is None:
            raise Refused("The schedule was removed before this run had started.")
        if schedule.script:
            made = Launch(run=_order_run(store, board, schedule, schedule.script, firing.due, digest_of(key)))
        else:
            made = _submit_job(store, board, schedule, firing.due, key, unchanged)
    except NoRowsLeft:
        made = unchanged
    except Exception as error:
        raise_if_passing(error)
        made = replace(unchanged, error=safe_message(error))
    return launch_log(store, name).create_if_absent(firing.number, made)


def job_options(schedule: Schedule, occasion: RunContext, **more: Any) -> SubmitOptions:
    templates = {
        key: _dated(text, key, occasion) for key in ("prompt", "system") if (text := schedule.options.get(key))
    }
    own = {
        "seed": occasion.seed,
        "output": schedule.output and occasion.path(schedule.output),
        "priority": schedule.priority,
        "labels": schedule.labels | {"schedule": schedule.name},
        "retention": schedule.retention,
    }
    return check_options(SubmitOptions, schedule.options | templates | own | more)


def _order_run(store: Store, board: StateCache, schedule: Schedule, script: RecipeFile, due: int, key: str) -> str:
    from warmbatch.recipes.definition.loading import (
        files_read,
        load,  # Arrow and NumPy are slow to import.
    )
    from warmbatch.recipes.runs.create import find_or_create_run, run_under

    occasion = schedule.occasion(due)
    output = schedule.output and occasion.path(schedule.output)
    if (run := run_under(store, key)) is None:
        if output:  # Paths that have a date may meet only on some days.
            check_overwrites([Named("--output", output)], files_read(script, occasion), str(store))
        terms = StoredRunOptions(
            True, schedule.priority, schedule.labels | {"schedule": schedule.name}, schedule.retention
        )
        with load(script, occasion) as loaded:
            run = find_or_create_run(store, key, loaded, terms, board.now())
    order_run(store, board, run, output)
    return run.id


def _submit_job(store: Store, board: StateCache, schedule: Schedule, due: int, key: str, before: Launch) -> Launch:
    occasion = schedule.occasion(due)
    input = occasion.path(schedule.input or "")
    goes_on = schedule.options.get("limit") and keys.source_identity(input) == before.input
    options = job_options(schedule, occasion, idempotency_key=key, **({"offset": before.offset} if goes_on else {}))
    job = job_under(store, key, options.team)  # First, since the input may have changed since an earlier try.
    if not job or not records.exists(store, keys.manifest(job.id)):
        job = submit(store, board, input, options)
    rows = records.require(store, keys.manifest(job.id), Manifest).rows
    return Launch(job=job.id, input=keys.source_identity(input), offset=options.offset + rows)


def _dated(text: str, key: str, occasion: RunContext) -> str:
    if any(name == RUN and field in occasion.variables() for name, field in Template(text, f"--{key}").fields):
        return f"{{% set {RUN} = {json.dumps(occasion.variables())} %}}{text}"
    return text
