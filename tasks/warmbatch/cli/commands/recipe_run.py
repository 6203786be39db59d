"""`warmbatch recipe run`: a whole recipe on this machine."""

import tempfile
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from warmbatch.cli.exits import leave, on_signal
from warmbatch.cli.files import outputs
from warmbatch.cli.flags import options
from warmbatch.cli.flags import recipe_options as recipe
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.output.recipe_report import Preview, end_with
from warmbatch.cli.output.terminal import print_message
from warmbatch.cli.recipe_workers import RecipeWorkers
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.recipes.definition.recipe_file import RecipeFile, read_recipe_file
from warmbatch.recipes.state.records import Run, StoredRunOptions
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.recipes.state.status import read_status
from warmbatch.recipes.state.step_jobs import WaitingForJob
from warmbatch.storage.addresses import file_at, store_at
from warmbatch.storage.overwrites import check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch.storage.store.directory import DEFAULT_STORE
from warmbatch_worker.errors import Refused, store_errors_refused

if TYPE_CHECKING:  # Arrow and NumPy are slow to import, so the commands load them late.
    from warmbatch.recipes.runs.rounds import Watcher

_PREVIEW = {"rows": 3, "limits": {"attempts": 24}}


@with_worker_flags
def run(
    file: recipe.File,
    *,
    output: recipe.AnyFolder = None,
    preview: recipe.Preview = False,
    seed: recipe.Seed = None,
    date: recipe.Date = None,
    continues: recipe.Continue = False,
    stats: options.Stats = None,
    store: options.StoreLocation = None,
    flags: WorkerOptions,
    config: options.Config = None,
) -> None:
    """Make a recipe's dataset on this machine. The same command again resumes it.

    Exits with 0 if it has all its rows, 1 if it could not finish, 2 if it was refused, 3 if a limit left it short.
    """
    from warmbatch.recipes.reading import files_read
    from warmbatch.recipes.runs.dataset import dataset_folder, publish

    script = read_recipe_file(file)
    occasion = recipe.occasion_of(script, seed, date)
    if preview:
        if stats or continues:
            raise Refused("--preview keeps nothing and knows no earlier run; leave out --stats and --continue.")
        _preview(script, occasion, flags, store_at(store) if store else None, output)
        return
    if output is None:
        raise Refused("Name the dataset's folder with -o, or add --preview.")
    check_overwrites(outputs(output, stats), files_read(script, occasion), store)
    (folder := dataset_folder(output)).check_writable("--output")
    if stats:
        file_at(stats).check_writable("--stats")
    storage = store_at(folder.beside(DEFAULT_STORE) if store is None else store)
    with on_signal(leave):
        made = _make(storage, script, occasion, StoredRunOptions(continues), flags, storage, lambda *_: None)
        address = publish(storage, made, output)
    end_with(replace(read_status(storage, made), dataset=address), stats)


def _preview(
    script: RecipeFile, occasion: RunContext, flags: WorkerOptions, cache: Store | None, output: str | None
) -> None:
    shown = Preview()
    with tempfile.TemporaryDirectory() as folder, on_signal(leave):
        store, small = store_at(folder), replace(script, given=script.given | _PREVIEW)
        shown.show(
            read_status(store, _make(store, small, occasion, StoredRunOptions(), flags, cache or store, shown.watch))
        )
    print_message(f"This was a preview, and {output or 'the output'} is untouched.")


def _make(
    store: Store,
    script: RecipeFile,
    occasion: RunContext,
    terms: StoredRunOptions,
    flags: WorkerOptions,
    cache: Store,
    watch: "Watcher",
) -> Run:
    from warmbatch.recipes.definition.loading import load
    from warmbatch.recipes.runs.create import find_or_create_run, fingerprint
    from warmbatch.recipes.runs.runner import advance

    with load(script, occasion) as loaded, store_errors_refused():
        workers = RecipeWorkers(loaded.pipeline.models, flags)
        made = find_or_create_run(
            store, fingerprint(loaded, terms.continues, workers.versions), loaded, terms, time.time()
        )
    for text in made.notes:
        print_message(text)
    if (status := read_status(store, made)).is_final:
        print_message(f"Run {made.id} has been made already; another --seed makes a new one.")
    else:
        dated = f" and the date {occasion.date}" * loaded.is_dated
        begun = f", {status.accepted:,} rows accepted so far" * bool(status.attempts)
        print_message(f"Run {made.id} of {made.name}, with the seed {occasion.seed}{dated}{begun}.")
    while True:
        try:
            advance(store, made, loaded.pipeline, watch)
            return made
        except WaitingForJob as waiting:
            job, model = waiting.job, waiting.model
        workers.finish(store, job, model, cache)
