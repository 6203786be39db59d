"""What a user does with a recipe's runs on the fleet: submit, wait, fetch, cancel and delete.

Arrow and NumPy are slow to import, so the modules that need them are loaded late.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from warmbatch.errors import UnknownJob, Unreachable, WaitTimeout
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RecipeSubmitOptions
from warmbatch.fleet.recipes import cancel_run, queue_run
from warmbatch.fleet.status import read_status as read_job_status
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import find_job
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.runs.deletion import delete_run
from warmbatch.recipes.state.lookup import find_run, latest_complete, queued_run_ids, resolve_run
from warmbatch.recipes.state.records import Run, StoredRunOptions
from warmbatch.recipes.state.status import RunStatus, read_run_status
from warmbatch.storage import records
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


@dataclass(frozen=True)
class RunProgress:
    """How far a submitted run is, and what it waits for."""

    run: RunStatus
    job: Status | None  # The job of its current step.
    earlier_run: str | None  # Without a job: a run of the same recipe that goes first.


def submit_recipe(
    connection: Connection, file: RecipeFile, options: RecipeSubmitOptions, other_outputs: Sequence[NamedPath] = ()
) -> Run:
    """Find or create the run, and queue it. The fleet writes the output only if that is in a bucket."""
    from warmbatch.recipes.definition.loading import files_read, load
    from warmbatch.recipes.runs.create import find_or_create_run, fingerprint
    from warmbatch.recipes.runs.dataset import dataset_folder

    context = options.run_context(file)
    outputs = [NamedPath(option_name("output"), options.output)] if options.output else []
    store_address = str(connection.store) if connection.has_store else None
    check_overwrites([*outputs, *other_outputs], files_read(file, context), store_address)
    if options.output:
        dataset_folder(options.output).check_writable(option_name("output"))
    stored = StoredRunOptions(
        continues=options.continues, priority=options.priority, labels=options.labels, retention=options.retention
    )
    with load(file, context) as recipe, connection.submitting() as (store, cache):
        run = find_or_create_run(store, fingerprint(recipe, options.continues), recipe, stored, cache.now())
        if stored not in (run.options, StoredRunOptions(continues=options.continues)):
            names = f"{option_name('priority')}, {option_name('labels')} or {option_name('retention')}"
            raise Refused(f"Run {run.id} has another {names}; leave them out to find it.")
        queue_run(store, cache, run, options.output if options.output and is_remote(options.output) else None)
    return run


def wait_for_run(
    connection: Connection, run: Run, timeout: float | None, on_progress: Callable[[RunProgress], object]
) -> RunStatus:
    """Return the run's final status, or raise `WaitTimeout` after that many seconds."""
    began = time.monotonic()
    while True:
        with suppress(Unreachable):
            if not find_run(connection.store, run.id):
                raise UnknownJob(f"Run {run.id} has been deleted.")
            status = read_run_status(connection.store, run)
            if status.is_final:
                return status
            on_progress(_progress(connection, status))
        waited = time.monotonic() - began
        left = (math.inf if timeout is None else timeout) - waited
        if left <= 0:
            raise WaitTimeout(f"After {timeout:g} s, run {run.id} is still going; the same command waits again.")
        time.sleep(min(left, 10.0, 0.25 + waited / 10))


def copy_dataset(store: Store, run: Run, status: RunStatus, output: str) -> RunStatus:
    """Write an ended run's dataset to `output`, unless it is there or there is none. Return the status with it."""
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    folder = dataset_folder(output)
    if status.dataset in (None, folder.identity):
        return status
    write_dataset(store, run, folder)
    return replace(status, dataset=folder.identity)


def save_dataset(store: Store, reference: str, output: str) -> RunStatus:
    """Write the dataset of a run, which is named by its id, or by its recipe for the newest complete one."""
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    run = latest_complete(store, reference) or resolve_run(store, reference)
    if not records.exists(store, run.keys.end):
        raise Refused(f"Run {run.id} has not ended, and a dataset appears only whole; `recipe status` shows it.")
    folder = dataset_folder(output)
    folder.check_writable(option_name("output"))
    write_dataset(store, run, folder)
    return replace(read_run_status(store, run), dataset=str(folder))


def cancel_submitted_run(connection: Connection, reference: str) -> RunStatus:
    run = resolve_run(connection.store, reference)
    cancel_run(connection, run)
    status = read_run_status(connection.store, run)
    if status.state == "in_progress":
        raise Refused(f"Run {run.id} belongs to a `warmbatch recipe run` command; stop that.")
    return status


def cancel_and_delete_run(connection: Connection, run_id: str) -> None:
    run = resolve_run(connection.store, run_id)
    if run.id != run_id:
        raise Refused(f"Name the run by its id; the newest of {run_id} is {run.id}.")
    cancel_run(connection, run)
    delete_run(connection.store, run, connection.now())


def _progress(connection: Connection, status: RunStatus) -> RunProgress:
    if job := status.job and find_job(connection.store, status.job):
        return RunProgress(status, job=read_job_status(connection.store, connection.cache, job), earlier_run=None)
    queued = queued_run_ids(connection.store, status.recipe)
    return RunProgress(status, job=None, earlier_run=queued[-1] if queued and queued[-1] != status.run else None)
