"""Makes a schedule of what a user gave, and refuses one whose runs could not work."""

import time
from itertools import islice
from typing import Any

from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.schedules.cron import due_times
from warmbatch.fleet.schedules.launching import job_options
from warmbatch.fleet.schedules.options import DECIDED_BY_SCHEDULE, ScheduleOptions
from warmbatch.fleet.schedules.records import (
    Schedule,
)
from warmbatch.fleet.submission import check_fleet_output
from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import check_options
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.records import FORMAT
from warmbatch.recipes.state.run_context import RunContext, is_dated
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import BadOption, option_name

_CHECKED_RUNS = 100  # So many coming runs must each have an output of their own.


def new_schedule(options: ScheduleOptions, work: RecipeFile | str, job_values: dict[str, Any]) -> Schedule:
    """Return the schedule, checked as far as that needs no file. `work` is a recipe, or a job's input."""
    recipe_file = work if isinstance(work, RecipeFile) else None
    values = options.model_dump(include=set(ScheduleOptions.model_fields))
    if options.seed is None:
        values["seed"] = recipe_file.recipe.seed if recipe_file else 0
    schedule = Schedule(
        format=FORMAT,
        **values,
        recipe_file=recipe_file,
        input=work if isinstance(work, str) else None,
        options=job_values,
    )
    contexts = _coming_runs(schedule)
    outputs = [output for context in contexts if (output := schedule.output_address(context))]
    if outputs and not is_remote(outputs[0]):
        fix = f"give an s3:// address, or leave out {option_name('output')}"
        raise BadOption(f"The fleet cannot write {options.output}; {fix}.", "output")
    reuses_output = len(set(outputs)) < len(outputs)
    if recipe_file:
        _check_recipe(schedule, recipe_file, contexts[0], reuses_output=reuses_output)
    else:
        _check_job(schedule, contexts[0], reuses_output=reuses_output)
    return schedule


def check_with_files(store: Store, schedule: Schedule) -> None:
    """Check the inputs and the output as the next run would. An input whose path has a date may not be there yet."""
    # Arrow and NumPy are slow to import.
    from warmbatch.recipes.definition.loading import files_read, load
    from warmbatch.recipes.runs.dataset import dataset_folder

    context = _coming_runs(schedule)[0]
    output = schedule.output_address(context)
    if recipe_file := schedule.recipe_file:
        if output:
            check_overwrites([NamedPath(option_name("output"), output)], files_read(recipe_file, context), str(store))
            dataset_folder(output).check_writable(option_name("output"))
        if not any(map(is_dated, recipe_file.addresses.values())):
            with load(recipe_file, context):
                pass
    elif schedule.input:
        options = job_options(schedule, context)
        check_fleet_output(store, output, context.path(schedule.input), format_for_options(options))
        if not is_dated(schedule.input):
            with open_input(schedule.input, options, options.model):
                pass


def _coming_runs(schedule: Schedule) -> list[RunContext]:
    coming = due_times(schedule.cron, schedule.timezone, time.time())
    return [schedule.run_context(due) for due in islice(coming, _CHECKED_RUNS)]


def _check_recipe(schedule: Schedule, file: RecipeFile, context: RunContext, *, reuses_output: bool) -> None:
    from warmbatch.recipes.definition.loading import check_without_tables

    if schedule.options:
        name = next(iter(schedule.options))
        raise Refused(f"{option_name(name)} is for a job; a recipe has its settings in its file.")
    if schedule.overlap == "allow":
        fix = f"let {option_name('overlap')} be skip or wait"
        raise BadOption(f"A recipe's runs go one at a time, so that each knows the last; {fix}.", "overlap")
    if reuses_output:
        raise Refused("Each run needs a folder of its own; put {{ run.date }} or {{ run.stamp }} in the output.")
    check_without_tables(file, context)


def _check_job(schedule: Schedule, context: RunContext, *, reuses_output: bool) -> None:
    context.path(schedule.input or "")  # It refuses a path that cannot be filled in.
    with at("options"):
        for name in DECIDED_BY_SCHEDULE:
            if name in schedule.options:
                raise BadOption(f"The schedule decides a job's {option_name(name)}; take it out of the options.", name)
        check_options(SubmitOptions, schedule.options)  # First alone, since `job_options` reads its templates.
        options = job_options(schedule, context)
        format_for_options(options).check_options(options)
    if reuses_output and schedule.options.get("limit") and not is_dated(schedule.input or ""):
        raise Refused(
            "Each run takes other rows, and would overwrite the last one's; put {{ run.date }} or {{ run.stamp }} "
            "in the output."
        )
