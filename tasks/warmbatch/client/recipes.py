"""What a user does with a recipe's runs on the fleet: submit, wait, fetch, cancel and delete.

Arrow and NumPy are slow to import, so the modules that need them are loaded late.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import UnknownJob, Unreachable, WaitTimeout
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.options import RecipeSubmitOptions
from warmbatch.fleet.recipes import cancel_run, queue_run
from warmbatch.fleet.status import read_status as read_job_status
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.progress.wait_reasons import NO_CONTROLLER
from warmbatch.jobs.records import find_job
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.runs.deletion import delete_run
from warmbatch.recipes.state.lookup import find_run, latest_complete, queued_run_ids, resolve_run
from warmbatch.recipes.state.records import DatasetFormat, Run, StoredRunOptions
from warmbatch.recipes.state.status import RunStatus, read_run_status
from warmbatch.storage import records
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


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
        dataset_folder(options.output, file.recipe).check_writable(option_name("output"))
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
    connection: Connection, run: Run, timeout: float | None, on_progress: Callable[[RunStatus, Status | None], object]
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
            job = _job_status(connection, status)
            on_progress(_with_wait(connection, status, job), job)
        waited = time.monotonic() - began
        left = (math.inf if timeout is None else timeout) - waited
        if left <= 0:
            raise WaitTimeout(f"After {timeout:g} s, run {run.id} is still going; the same command waits again.")
        time.sleep(min(left, 10.0, 0.25 + waited / 10))


def copy_dataset(store: Store, run: Run, status: RunStatus, output: str) -> RunStatus:
    """Write an ended run's dataset to `output`, unless it is there or there is none. Return the status with it."""
    from warmbatch.recipes.definition.pipeline import recipe_of
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    folder = dataset_folder(output, recipe_of(run))
    if status.dataset in (None, folder.identity):
        return status
    write_dataset(store, run, folder)
    return replace(status, dataset=folder.identity)


def save_dataset(store: Store, reference: str, output: str, file_type: DatasetFormat | None = None) -> RunStatus:
    """Write the dataset of a run, which is named by its id, or by its recipe for the newest complete one."""
    from warmbatch.recipes.definition.pipeline import recipe_of
    from warmbatch.recipes.runs.dataset import dataset_folder, write_dataset

    run = latest_complete(store, reference) or resolve_run(store, reference)
    if not records.exists(store, run.keys.end):
        raise Refused(f"Run {run.id} has not ended, and a dataset appears only whole; `recipe status` shows it.")
    folder = dataset_folder(output, recipe_of(run))
    folder.check_writable(option_name("output"))
    write_dataset(store, run, folder, file_type)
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


def run_status(connection: Connection, run: Run) -> RunStatus:
    """Return the run's status, with what it is waiting for."""
    status = read_run_status(connection.store, run)
    return status if status.is_final else _with_wait(connection, status, _job_status(connection, status))


def _job_status(connection: Connection, status: RunStatus) -> Status | None:
    """Return the status of the job of the run's current step."""
    job = find_job(connection.store, status.job) if status.job else None
    return read_job_status(connection.store, connection.cache, job) if job else None


def _with_wait(connection: Connection, status: RunStatus, job: Status | None) -> RunStatus:
    queued = queued_run_ids(connection.store, status.recipe)
    if status.run not in queued:
        waiting_for = "the `warmbatch recipe run` command that began it"
    elif job and not job.is_final and not job.waits_for("run_command"):
        waiting_for = job.waiting_for or ""
    elif not job and queued[-1] != status.run:
        waiting_for = f"the earlier run {queued[-1]}, which `recipe status` shows and `recipe cancel` stops"
    else:
        waiting_for = _why_no_controller(connection) or "the controller"
    return replace(status, waiting_for=waiting_for or None)


def _why_no_controller(connection: Connection) -> str | None:
    cache = connection.cache
    try:
        return NO_CONTROLLER if cache and not cache.has_controller(cache.now()) else None
    except RedisError:
        return "Redis"
