"""The commands for recipes on the fleet, and for the runs in a store."""

from typing import Annotated, NoReturn

from warmbatch.cli.exits import on_signal
from warmbatch.cli.flags.common import FleetFlags, Json, RecipePath, Stats, StoreFlags, Timeout, Wait
from warmbatch.cli.output.recipe_report import rows_of, run_lines
from warmbatch.cli.output.report import moment
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.cli.recipe_exit import end_with
from warmbatch.client import recipes
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RecipeSubmitOptions
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.results.statistics_file import check_statistics_file
from warmbatch.recipes.definition.recipe_file import read_recipe_file
from warmbatch.recipes.state.lookup import latest_dataset, newest_runs, resolve_run
from warmbatch.recipes.state.records import DatasetFormat, Run
from warmbatch.recipes.state.status import RunStatus, read_run_status
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.overwrites import NamedPath
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.options import Option

_RunOrRecipe = Annotated[
    str, Option("A run's id, or a recipe's name for its newest run.", metavar="RUN", is_argument=True)
]


def submit(
    file: RecipePath,
    *,
    options: RecipeSubmitOptions,
    wait: Wait = False,
    timeout: Timeout = None,
    stats: Stats = None,
    fleet: FleetFlags,
) -> None:
    """Hand a recipe to the fleet, and print the run's id. The same command again finds that run, or resumes it."""
    recipe_file = read_recipe_file(file)
    has_local_output = options.output and not is_remote(options.output)
    if not wait and (has_local_output or stats or timeout is not None):
        raise Refused("--timeout, --stats and an output that is in no bucket need this command to stay; add --wait.")
    check_statistics_file(stats)
    connection = fleet.connection()
    run = recipes.submit_recipe(connection, recipe_file, options, [NamedPath("--stats", stats)] if stats else [])
    print_result(run.id)
    for text in run.notes:
        print_message(text)
    found = read_run_status(connection.store, run)
    if found.is_final:
        print_message(f"Run {run.id} has been made already; another --seed makes a new one.")
    elif wait:
        found = _wait(connection, run, timeout)
    else:
        print_message(f"Run {run.id} of {run.name} is with the fleet; `warmbatch recipe status {run.id}` shows it.")
        return
    if options.output:
        found = recipes.copy_dataset(connection.store, run, found, options.output)
    end_with(found, stats)


def status(
    run: Annotated[
        str | None, Option("A run's id, or a recipe's name for its newest run.", metavar="[RUN]", is_argument=True)
    ] = None,
    *,
    json: Json = False,
    fleet: FleetFlags,
) -> None:
    """Show a run's count after each step. Without a run, it lists each recipe's newest and unfinished ones."""
    connection = fleet.connection()
    if run:
        _show_run(recipes.run_status(connection, resolve_run(connection.store, run)), json)
    else:
        _show_runs([recipes.run_status(connection, each) for each in newest_runs(connection.store)], json)


def latest(
    name: Annotated[str, Option("The recipe's name.", metavar="NAME", is_argument=True)], *, fleet: StoreFlags
) -> None:
    """Print the address of the recipe's newest complete dataset."""
    address = latest_dataset(fleet.connection().store, name)
    if address is None:
        raise WarmbatchError(f"{name!r} has no complete run in this store; `warmbatch recipe status` lists them.")
    print_result(address)


def results(
    run: _RunOrRecipe,
    *,
    output: Annotated[str, Option("The dataset's folder.", metavar="DIR", flags=("-o", "--output"))],
    format: Annotated[DatasetFormat | None, Option("Replaces the recipe's `output.format`.", variable=False)] = None,
    fleet: StoreFlags,
) -> None:
    """Write a run's dataset to a folder. A recipe's name means its newest complete run."""
    saved = recipes.save_dataset(fleet.connection().store, run, output, format)
    print_message(f"Wrote run {saved.run}, with {rows_of(saved)} rows, to {saved.dataset}.")


def cancel(run: _RunOrRecipe, *, fleet: FleetFlags) -> None:
    """Stop a submitted run. Submitting it again goes on from there."""
    cancelled = recipes.cancel_submitted_run(fleet.connection(), run)
    print_message(f"Run {cancelled.run} is {cancelled.state}.")


def delete(run: Annotated[str, Option("The run's id.", metavar="RUN", is_argument=True)], *, fleet: FleetFlags) -> None:
    """Remove a run with its jobs and rows from the store. An output that was written elsewhere stays."""
    recipes.cancel_and_delete_run(fleet.connection(), run)
    print_message(f"Run {run} is deleted.")


def _show_run(run: RunStatus, json: bool) -> None:
    if json:
        print_json(run)
        return
    for line in run_lines(run):
        print_result(line)
    if run.error:
        print_result(run.error)


def _show_runs(runs: list[RunStatus], json: bool) -> None:
    if json:
        print_json(runs)
    elif runs:
        rows = ([run.recipe, run.run, run.state, rows_of(run), moment(run.created_at)] for run in runs)
        print_table([["RECIPE", "RUN", "STATE", "ROWS", "CREATED"], *rows])
        for run in runs:
            if run.waiting_for:
                print_result(f"Run {run.run} is waiting for {run.waiting_for}.")
    else:
        print_message("There are no recipes in this store; `warmbatch recipe submit` makes one.")


def _wait(connection: Connection, run: Run, timeout: float | None) -> RunStatus:
    last_line = ""

    def show(status: RunStatus, job: Status | None) -> None:
        nonlocal last_line
        line = f"{rows_of(status)} rows accepted; {_activity(status, job)}."
        if line != last_line:
            print_message(line)
        last_line = line

    def leave(signal_number: int) -> NoReturn:
        print_message("Interrupted. The run goes on, and the same command comes back to it.")
        raise SystemExit(128 + signal_number)

    with on_signal(leave):
        return recipes.wait_for_run(connection, run, timeout, show)


def _activity(status: RunStatus, job: Status | None) -> str:
    parts = [f"job {job.job} has {job.rows.succeeded + job.rows.failed:,}/{job.rows.total:,}"] if job else []
    if status.waiting_for:
        parts.append(f"waiting for {status.waiting_for}")
    return ", ".join(parts)
