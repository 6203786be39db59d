"""Starts the run or the job of a due time. Doing it again, or twice at once, starts no second one."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from warmbatch.errors import NoRowsLeft, safe_message
from warmbatch.fleet.events import raise_if_outage
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.recipes import queue_run
from warmbatch.fleet.redis.registry import read_workers, ready_groups, why_unmatched
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.schedules.records import Launch, Schedule, Trigger, definition_log, launch_log, read_launch
from warmbatch.fleet.submission import pin_to_reuse, submit
from warmbatch.fleet.webhooks.outbox import announce_failed_launch
from warmbatch.formats.table.templates import Template
from warmbatch.jobs.create.idempotency import find_job_by_key
from warmbatch.jobs.options import check_options
from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import Manifest, find_job
from warmbatch.recipes.state.records import StoredRunOptions
from warmbatch.recipes.state.run_context import RUN, RunContext
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import is_local, is_remote
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import BadOption, option_name, spelling, spelling_of
from warmbatch_worker.startup_cache import digest_of

LAST_RUN = "last"  # As a schedule's `reuse`, it stands for the job before.


def make_parent_folder(store: Store, output: str) -> None:
    """Prepare for a local output, whose folder may be named by a date. Refuse one that the fleet may not see."""
    if not is_local(output):
        return
    if is_remote(str(store)):
        fix = f"give an s3:// address, or leave out {option_name('output')}"
        raise BadOption(f"The fleet cannot write {output}, since its store is in a bucket; {fix}.", "output")
    with suppress(OSError):  # The check of the output then says what is wrong.
        Path(output).parent.mkdir(parents=True, exist_ok=True)


def launch(store: Store, cache: StateCache, name: str, trigger: Trigger) -> Launch:
    """Start what the trigger decided to run, and record what was started or why nothing was."""
    previous = read_launch(store, name, trigger.last_run) or Launch()
    key = f"schedule:{name}:{trigger.due}"
    try:
        schedule = definition_log(store, name).get(trigger.version)
        if schedule is None:
            raise Refused("The schedule was removed before this run had started.")
        context = schedule.run_context(trigger.due)
        if output := schedule.output_of(trigger):
            make_parent_folder(store, output)
        spell = spelling_of("key" if schedule.is_declared else "flag", SubmitOptions)
        with spelling(spell, only=SubmitOptions.model_fields):
            if schedule.recipe_file:
                launched = _start_run(store, cache, schedule, context, output, key=digest_of(key))
            else:
                launched = _start_job(store, cache, schedule, context, output, key=key, previous=previous)
    except NoRowsLeft:
        launched = _nothing_after(previous)
    except Exception as error:
        raise_if_outage(error)
        return record_failure(store, name, trigger, safe_message(error))
    return launch_log(store, name).create_if_absent(trigger.number, launched)


def record_failure(store: Store, name: str, trigger: Trigger, error: str) -> Launch:
    """Record why nothing was started for the trigger."""
    if schedule := definition_log(store, name).get(trigger.version):
        announce_failed_launch(store, schedule.options.get("team", keys.DEFAULT_TEAM), name, trigger.due)
    launched = replace(_nothing_after(read_launch(store, name, trigger.last_run) or Launch()), error=error)
    return launch_log(store, name).create_if_absent(trigger.number, launched)


def _nothing_after(previous: Launch) -> Launch:
    return Launch(input=previous.input, offset=previous.offset, earlier_job=previous.job or previous.earlier_job)


def job_options(schedule: Schedule, context: RunContext, **overrides: Any) -> SubmitOptions:
    """Return the options of the schedule's job for one due time."""
    templates = {
        key: _with_run_variable(text, key, context)
        for key in ("prompt", "system")
        if (text := schedule.options.get(key))
    }
    decided = {
        "seed": context.seed,
        "output": schedule.output_address(context),
        "priority": schedule.priority,
        "labels": schedule.run_labels,
        "retention": schedule.retention,
    }
    return check_options(SubmitOptions, schedule.options | templates | decided | overrides)


def _start_run(
    store: Store, cache: StateCache, schedule: Schedule, context: RunContext, output: str | None, *, key: str
) -> Launch:
    # Arrow and NumPy are slow to import.
    from warmbatch.recipes.definition.loading import files_read, load
    from warmbatch.recipes.runs.create import find_or_create_run, run_under

    assert schedule.recipe_file
    run = run_under(store, key)
    if run is None:
        if output:  # Paths that have a date may meet only on some days.
            reads = files_read(schedule.recipe_file, context)
            check_overwrites([NamedPath(option_name("output"), output)], reads, str(store))
        options = StoredRunOptions(
            continues=True, priority=schedule.priority, labels=schedule.run_labels, retention=schedule.retention
        )
        with load(schedule.recipe_file, context) as checked:
            run = find_or_create_run(store, key, checked, options, cache.now())
    queue_run(store, cache, run, output)
    return Launch(run=run.id)


def _start_job(
    store: Store,
    cache: StateCache,
    schedule: Schedule,
    context: RunContext,
    output: str | None,
    *,
    key: str,
    previous: Launch,
) -> Launch:
    address = context.path(schedule.input or "")
    identity = keys.source_identity(address)
    overrides: dict[str, Any] = {"idempotency_key": key, "output": output}
    if schedule.options.get("limit") and identity == previous.input:
        overrides["offset"] = previous.offset
    options = job_options(schedule, context, **overrides)
    if options.reuse == LAST_RUN:
        options = options.model_copy(update={"reuse": _reusable(store, cache, previous, options)})
    # An earlier try's job is looked for first, since submitting again is refused if the input has changed meanwhile.
    job = find_job_by_key(store, key, options.team)
    if not job or not records.exists(store, keys.manifest(job.id)):
        job = submit(store, cache, address, options, is_scheduled=True)
    rows = records.require(store, keys.manifest(job.id), Manifest).rows
    return Launch(job=job.id, input=identity, offset=options.offset + rows)


def _reusable(store: Store, cache: StateCache, previous: Launch, options: SubmitOptions) -> str | None:
    """Return the last job, unless reusing it would keep the new one from running. Then all rows are computed."""
    job_id = previous.job or previous.earlier_job
    job = find_job(store, job_id) if job_id else None
    if not job or ((status := final_status(store, job)) and status.state != "completed"):
        return None
    try:
        pin = pin_to_reuse(store, job.id, options, options.model)
    except Refused:
        return None
    groups = ready_groups(read_workers(cache.redis, cache.fleet, cache.now()))
    return None if why_unmatched(job, pin, groups) else job.id


def _with_run_variable(text: str, key: str, context: RunContext) -> str:
    """Return the template with a definition of `run` before it, if it uses `run.date` or the like."""
    variables = context.variables()
    if any(name == RUN and field in variables for name, field in Template(text, option_name(key)).fields):
        return f"{{% set {RUN} = {json.dumps(variables)} %}}{text}"
    return text
