"""Runs a whole recipe on this machine. `warmbatch recipe run` is a call of `run_recipe` or `preview_recipe`."""

import logging
import tempfile
import time
from contextlib import closing

from msgspec.structs import replace

from warmbatch.errors import store_errors_refused
from warmbatch.jobs.results.statistics_file import check_statistics_file, named_outputs
from warmbatch.local.observer import SILENT, Observer
from warmbatch.local.recipe_workers import RecipeWorkers
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.recipes.definition.loading import files_read, load
from warmbatch.recipes.definition.recipe_file import RecipeFile, read_recipe_file
from warmbatch.recipes.options import RecipeOptions
from warmbatch.recipes.runs.create import find_or_create_run, fingerprint
from warmbatch.recipes.runs.dataset import dataset_folder, publish
from warmbatch.recipes.runs.rounds import Watcher
from warmbatch.recipes.runs.runner import advance
from warmbatch.recipes.state.records import Run, StoredRunOptions
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.recipes.state.status import RunStatus, read_run_status
from warmbatch.recipes.state.step_jobs import WaitingForJob
from warmbatch.storage.addresses import store_at
from warmbatch.storage.overwrites import check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch.wording import row_count
from warmbatch_worker.options import as_keyword, default_spelling, option_name

log = logging.getLogger(__name__)

_PREVIEW = {"rows": 3, "limits": {"attempts": 24}}


@default_spelling(as_keyword)
def run_recipe(
    path: str,
    output: str,
    options: RecipeOptions,
    worker_options: WorkerOptions,
    *,
    store: str | None = None,
    stats: str | None = None,
    observer: Observer = SILENT,
) -> RunStatus:
    """Make the recipe's dataset in the output folder. Calling it again with the same arguments resumes the run.

    `stats` names a file to which the caller will write the status. It is checked here, before any work.
    """
    file = read_recipe_file(path)
    context = options.run_context(file)
    check_overwrites(named_outputs(output, stats), files_read(file, context), store)
    folder = dataset_folder(output, file.recipe)
    folder.check_writable(option_name("output"))
    check_statistics_file(stats)
    run_store = store_at(folder.beside(DEFAULT_STORE) if store is None else store)
    workers = RecipeWorkers(worker_options, run_store, observer)
    run = _make(run_store, file, context, options.continues, workers, watch=lambda *_: None)
    dataset = publish(run_store, run, output)
    return replace(read_run_status(run_store, run), dataset=dataset)


@default_spelling(as_keyword)
def preview_recipe(
    path: str,
    options: RecipeOptions,
    worker_options: WorkerOptions,
    watch: Watcher,
    *,
    store: str | None = None,
    observer: Observer = SILENT,
) -> RunStatus:
    """Make a few rows in a temporary store, and show each step's rows to `watch`. `store` only caches the start-up."""
    file = read_recipe_file(path)
    context = options.run_context(file)
    with tempfile.TemporaryDirectory() as folder:
        run_store = store_at(folder)
        workers = RecipeWorkers(worker_options, store_at(store) if store else run_store, observer)
        small = replace(file, values=file.values | _PREVIEW)
        return read_run_status(run_store, _make(run_store, small, context, False, workers, watch=watch))


def _make(
    store: Store, file: RecipeFile, context: RunContext, continues: bool, workers: RecipeWorkers, *, watch: Watcher
) -> Run:
    """Find or create the run, and take it to its end by running each job that it waits for."""
    with load(file, context) as recipe, store_errors_refused():
        versions = workers.find_models(recipe.pipeline.models)
        run_fingerprint = fingerprint(recipe, continues, versions)
        run = find_or_create_run(store, run_fingerprint, recipe, StoredRunOptions(continues), time.time())
        workers.check_engine(store, run)
    for text in run.notes:
        log.info(text)
    log.info(_headline(run, read_run_status(store, run), context, recipe.is_dated))
    with closing(workers):
        while True:
            try:
                advance(store, run, recipe.pipeline, watch)
                return run
            except WaitingForJob as waiting:
                job, model = waiting.job, waiting.model
            workers.run(store, run, job, model)


def _headline(run: Run, status: RunStatus, context: RunContext, is_dated: bool) -> str:
    if status.is_final:
        return f"Run {run.id} has been made already; another {option_name('seed')} makes a new one."
    date = f" and the date {context.date}" if is_dated else ""
    begun = f", {row_count(status.accepted)} accepted so far" if status.attempts else ""
    return f"Run {run.id} of {run.name}, with the seed {context.seed}{date}{begun}."
