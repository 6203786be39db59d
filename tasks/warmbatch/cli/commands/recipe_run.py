"""`warmbatch recipe run`: a whole recipe on this machine."""

from typing import Annotated

from warmbatch.cli.exits import leave, on_signal
from warmbatch.cli.flags.common import LocalStore, RecipePath, Stats
from warmbatch.cli.observer import TerminalObserver
from warmbatch.cli.output.recipe_report import Preview
from warmbatch.cli.output.terminal import print_message
from warmbatch.cli.recipe_exit import end_with
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.recipes.options import RecipeOptions
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option


def run(
    file: RecipePath,
    *,
    output: Annotated[str | None, Option("The dataset's folder.", metavar="DIR", flags=("-o", "--output"))] = None,
    preview: Annotated[bool, Option("Show a few rows through every step, and keep nothing.")] = False,
    options: RecipeOptions,
    stats: Stats = None,
    store: LocalStore = None,
    worker_options: WorkerOptions,
) -> None:
    """Make a recipe's dataset on this machine. The same command again resumes it.

    Exits with 0 if it has all its rows, 1 if it could not finish, 2 if it was refused, 3 if a limit left it short.
    """
    from warmbatch.local.recipes import preview_recipe, run_recipe  # Arrow and NumPy are slow to import.

    observer = TerminalObserver()
    if preview:
        if stats or options.continues:
            raise Refused("--preview keeps nothing and knows no earlier run; leave out --stats and --continue.")
        shown = Preview()
        with on_signal(leave):
            shown.show(preview_recipe(file, options, worker_options, shown.watch, store=store, observer=observer))
        print_message(f"This was a preview, and {output or 'the output'} is untouched.")
        return
    if output is None:
        raise Refused("Name the dataset's folder with -o, or add --preview.")
    with on_signal(leave):
        status = run_recipe(file, output, options, worker_options, store=store, stats=stats, observer=observer)
    end_with(status, stats)
