"""The commands for recipes on the fleet, and for the runs in a store."""

import math
import time
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from warmbatch.cli.exits import on_signal
from warmbatch.cli.files import outputs
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags import recipe_options as recipe
from warmbatch.cli.output.recipe_report import end_with, rows_of, run_lines
from warmbatch.cli.output.report import moment
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.client.client import Client
from warmbatch.errors import UnknownJob, WaitTimeout
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.controller.recipe_runs import cancel_run, order_run
from warmbatch.fleet.options import RunOptions
from warmbatch.fleet.status import read_status as read_job_status
from warmbatch.jobs.options import check_options
from warmbatch.jobs.records import find_job
from warmbatch.recipes.definition.recipe_file import read_recipe_file
from warmbatch.recipes.runs.deletion import delete_run
from warmbatch.recipes.state.records import (
    Run,
    StoredRunOptions,
    find_run,
    latest_complete,
    newest_runs,
    queued_run_ids,
    resolve_run,
)
from warmbatch.recipes.state.status import RunStatus, read_status
from warmbatch.storage import records
from warmbatch.storage.addresses import file_at, is_remote
from warmbatch.storage.overwrites import check_overwrites
from warmbatch_worker.errors import Refused, Unreachable, WarmbatchError


def submit(
    file: recipe.File,
    *,
    output: recipe.FleetFolder = None,
    wait: fleet.Wait = False,
    seed: recipe.Seed = None,
    date: recipe.Date = None,
    continues: recipe.Continue = False,
    priority: fleet.Priority = None,
    label: fleet.Labels = None,
    retention: recipe.Retention = None,
    timeout: fleet.Timeout = None,
    stats: options.Stats = None,
    store: fleet.Store = None,
    broker: fleet.Broker = None,
    config: options.Config = None,
) -> None:
    """Hand a recipe to the fleet, and print the run's id. The same command again finds that run, or resumes it."""
    from warmbatch.recipes.definition.loading import load
    from warmbatch.recipes.reading import files_read
    from warmbatch.recipes.runs.create import find_or_create_run, fingerprint
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    wishes = {"output": output, "priority": priority, "labels": fleet.parse_labels(label), "retention": retention}
    asked, script = check_options(RunOptions, wishes), read_recipe_file(file)
    if not wait and ((output and not is_remote(output)) or stats or timeout is not None):
        raise Refused("--timeout, --stats and an output on this machine need this command to stay; add --wait.")
    occasion = recipe.occasion_of(script, seed, date)
    check_overwrites(outputs(output, stats), files_read(script, occasion), store)
    folder = dataset_folder(output) if output else None
    for place, flag in ((folder, "--output"), (stats and file_at(stats), "--stats")):
        if place:
            place.check_writable(flag)
    connection, terms = (
        Connection(store, broker),
        StoredRunOptions(continues, asked.priority, asked.labels, asked.retention),
    )
    with load(script, occasion) as loaded, connection.submitting() as (storage, board):
        run = find_or_create_run(storage, fingerprint(loaded, continues), loaded, terms, board.now())
        if terms not in (run.terms, StoredRunOptions(continues)):
            raise Refused(f"Run {run.id} has another --priority, --label or --retention; leave them out to find it.")
        order_run(storage, board, run, output if output and is_remote(output) else None)
    print_result(run.id)
    for text in run.notes:
        print_message(text)
    if (found := read_status(storage, run)).is_final:
        print_message(f"Run {run.id} has been made already; another --seed makes a new one.")
    elif wait:
        found = _wait(connection, run, timeout)
    else:
        print_message(f"Run {run.id} of {run.name} is with the fleet; `warmbatch recipe status {run.id}` shows it.")
        return
    if folder and found.dataset not in (None, folder.identity):
        write_dataset(storage, run, folder)
        found = replace(found, dataset=folder.identity)
    end_with(found, stats)


def status(
    run: recipe.AnyReference = None,
    *,
    json: fleet.Json = False,
    store: fleet.Store = None,
    config: options.Config = None,
) -> None:
    """Show a run's count after each step. Without a run, it lists each recipe's newest and unfinished ones."""
    storage = Connection(store, None).store
    shown = [read_status(storage, each) for each in ([resolve_run(storage, run)] if run else newest_runs(storage))]
    if json:
        print_json(shown[0] if run else shown)
    elif run:
        for line in (*run_lines(shown[0]), *filter(None, [shown[0].error])):
            print_result(line)
    elif shown:
        rows = ([each.recipe, each.run, each.state, rows_of(each), moment(each.created_at)] for each in shown)
        print_table([["RECIPE", "RUN", "STATE", "ROWS", "CREATED"], *rows])
    else:
        print_message("There are no recipes in this store; `warmbatch recipe submit` makes one.")


def latest(name: recipe.RecipeName, store: fleet.Store = None, config: options.Config = None) -> None:
    """Print the address of the recipe's newest complete dataset."""
    if (address := Client(store or "").latest_dataset(name)) is None:
        raise WarmbatchError(f"{name!r} has no complete run in this store; `warmbatch recipe status` lists them.")
    print_result(address)


def results(
    run: recipe.Reference, *, output: recipe.Folder, store: fleet.Store = None, config: options.Config = None
) -> None:
    """Write a run's dataset to a folder. A recipe's name means its newest complete run."""
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    storage = Connection(store, None).store
    found = latest_complete(storage, run) or resolve_run(storage, run)
    if not records.exists(storage, found.keys.end):
        raise Refused(f"Run {found.id} has not ended, and a dataset appears only whole; `recipe status` shows it.")
    (folder := dataset_folder(output)).check_writable("--output")
    write_dataset(storage, found, folder)
    print_message(f"Wrote run {found.id}, with {rows_of(read_status(storage, found))} rows, to {folder}.")


def cancel(
    run: recipe.Reference, store: fleet.Store = None, broker: fleet.Broker = None, config: options.Config = None
) -> None:
    """Stop a submitted run. Submitting it again goes on from there."""
    connection = Connection(store, broker)
    cancel_run(connection, found := resolve_run(connection.store, run))
    if (state := read_status(connection.store, found).state) == "in_progress":
        raise Refused(f"Run {found.id} belongs to a `warmbatch recipe run` command; stop that.")
    print_message(f"Run {found.id} is {state}.")


def delete(
    run: recipe.RunId, store: fleet.Store = None, broker: fleet.Broker = None, config: options.Config = None
) -> None:
    """Remove a run with its jobs and rows from the store. An output that was written elsewhere stays."""
    connection = Connection(store, broker)
    if (found := resolve_run(connection.store, run)).id != run:
        raise Refused(f"Name the run by its id; the newest of {run} is {found.id}.")
    cancel_run(connection, found)
    delete_run(connection.store, found, connection.now())
    print_message(f"Run {run} is deleted.")


def _wait(connection: Connection, run: Run, timeout: float | None) -> RunStatus:
    def leave(signal_number: int) -> NoReturn:
        print_message("Interrupted. The run goes on, and the same command comes back to it.")
        raise SystemExit(128 + signal_number)

    began, told = time.monotonic(), ""
    with on_signal(leave):
        while True:
            with suppress(Unreachable):
                if not find_run(connection.store, run.id):
                    raise UnknownJob(f"Run {run.id} has been deleted.")
                if (found := read_status(connection.store, run)).is_final:
                    return found
                if (news := _news(connection, found)) != told:
                    print_message(told := news)
            waited = time.monotonic() - began
            if (left := (math.inf if timeout is None else timeout) - waited) <= 0:
                raise WaitTimeout(f"After {timeout:g} s, run {run.id} is still going; the same command waits again.")
            time.sleep(min(left, 10.0, 0.25 + waited / 10))


def _news(connection: Connection, found: RunStatus) -> str:
    news = f"{rows_of(found)} rows accepted"
    if not (job := found.job and find_job(connection.store, found.job)):
        first = queued_run_ids(connection.store, found.recipe)[-1:]
        if first in ([], [found.run]):
            return f"{news}; waiting for the controller."
        return f"{news}; waiting for the earlier run {first[0]}, which `recipe status` shows and `recipe cancel` stops."
    doing = read_job_status(connection.store, connection.board, job)
    need = (
        f", waiting for {doing.waiting_for}" if doing.waiting_for and "warmbatch run" not in doing.waiting_for else ""
    )
    return f"{news}; job {job.id} has {doing.rows.succeeded + doing.rows.failed:,}/{doing.rows.total:,}{need}."
