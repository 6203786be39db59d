"""Makes a schedule of what a user gave, and refuses one whose runs could not work."""

import time
from itertools import islice
from typing import Any

from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.schedules.cron import due_times
from warmbatch.fleet.schedules.launching import LAST_RUN, job_options, make_parent_folder
from warmbatch.fleet.schedules.options import DECIDED_BY_SCHEDULE, ScheduleOptions
from warmbatch.fleet.schedules.records import (
    Schedule,
)
from warmbatch.fleet.submission import check_fleet_output
from warmbatch.jobs.create.inputs import open_input
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import check_options
from warmbatch.recipes.definition.recipe_file import RecipeFile, absolute
from warmbatch.recipes.state.records import FORMAT
from warmbatch.recipes.state.run_context import RunContext, is_dated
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
    values["output"] = absolute_output(options.output)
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
    reuses_output = len(set(outputs)) < len(outputs)
    if recipe_file:
        _check_recipe(schedule, recipe_file, contexts[0], reuses_output=reuses_output)
    else:
        _check_job(schedule, contexts[0], reuses_output=reuses_output)
    return schedule


def absolute_output(output: str | None) -> str | None:
    """Return the address as a controller in another working directory needs it."""
    if output is None or "://" in output:
        return output
    return absolute(output) + ("/" if output.endswith("/") else "")


def check_with_files(store: Store, schedule: Schedule) -> None:
    """Check the inputs and the output as the next run would. An input whose path has a date may not be there yet."""
    from warmbatch.recipes.definition.loading import load  # Arrow and NumPy are slow to import.

    context = _coming_runs(schedule)[0]
    if output := schedule.output_address(context):
        check_output(store, schedule, context, output)
    if recipe_file := schedule.recipe_file:
        if not any(map(is_dated, recipe_file.addresses.values())):
            with load(recipe_file, context):
                pass
    elif schedule.input and not is_dated(schedule.input):
        options = job_options(schedule, context)
        with open_input(schedule.input, options, options.model):
            pass


def check_output(store: Store, schedule: Schedule, context: RunContext, output: str) -> None:
    from warmbatch.recipes.definition.loading import files_read
    from warmbatch.recipes.runs.dataset import dataset_folder

    make_parent_folder(store, output)
    if recipe_file := schedule.recipe_file:
        check_overwrites([NamedPath(option_name("output"), output)], files_read(recipe_file, context), str(store))
        dataset_folder(output, recipe_file.recipe).check_writable(option_name("output"))
    else:
        job_format = format_for_options(job_options(schedule, context))
        check_fleet_output(store, output, context.path(schedule.input or ""), job_format)


def needs_own_output(schedule: Schedule) -> bool:
    """Return whether each run has other rows, so that overwriting another's output would lose some."""
    return bool(schedule.recipe_file or (schedule.options.get("limit") and not is_dated(schedule.input or "")))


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
        raise Refused(f"Each run needs a folder of its own; {_unique_output_remedy(schedule)}.")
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
        if options.reuse == LAST_RUN and options.temperature:
            raise BadOption(
                f"Each run samples with a new seed, so no row is the same; leave out {option_name('reuse')}.",
                "reuse",
            )
    if reuses_output and needs_own_output(schedule):
        raise Refused(
            f"Each run takes other rows, and would overwrite the last one's; {_unique_output_remedy(schedule)}."
        )


def _unique_output_remedy(schedule: Schedule) -> str:
    dates = [run.date for run in _coming_runs(schedule)]
    if len(set(dates)) < len(dates):
        return "put {{ run.stamp }} in the output, since the schedule runs more than once a day"
    return "put {{ run.date }} or {{ run.stamp }} in the output"
