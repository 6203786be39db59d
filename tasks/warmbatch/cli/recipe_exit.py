"""Ends a command that has made or waited for a recipe's run."""

from typing import NoReturn

import typer

from warmbatch.cli.exits import Exit
from warmbatch.cli.output.recipe_report import show_run
from warmbatch.cli.output.terminal import print_message
from warmbatch.jobs.results.statistics_file import write_statistics
from warmbatch.recipes.state.status import RunStatus
from warmbatch_worker.errors import WarmbatchError


def end_with(status: RunStatus, stats: str | None) -> NoReturn:
    """Print the run's report, write --stats, and exit with the status that the run calls for."""
    show_run(status)
    if stats:
        write_statistics(stats, status)
    if status.state not in ("completed", "short"):
        raise WarmbatchError(f"Run {status.run} has stopped. {status.error} The same command goes on from there.")
    if status.error:
        print_message(f"The dataset is short. {status.error}")
    raise typer.Exit(Exit.ROWS_FAILED if status.error else Exit.SUCCEEDED)
