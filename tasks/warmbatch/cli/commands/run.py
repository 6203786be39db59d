"""`warmbatch run`: a whole job on this machine."""

from typing import Annotated

import typer

from warmbatch.cli.exits import leave, on_signal, rows_exit
from warmbatch.cli.flags.common import InputFlags, LocalStore, Stats
from warmbatch.cli.flags.generator import Without
from warmbatch.cli.observer import TerminalObserver
from warmbatch.cli.output.report import labelled, show_statistics
from warmbatch.cli.output.terminal import print_message
from warmbatch.local.jobs import LocalJobOptions, run_job
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.options import Option


def run(
    *,
    input: InputFlags,
    output: Annotated[
        str, Option("The results, in input order.", metavar="FILE", flags=("-o", "--output", "--output-file"))
    ],
    stats: Stats = None,
    store: LocalStore = None,
    options: Annotated[LocalJobOptions, Without("adapters")],
    worker_options: WorkerOptions,
) -> None:
    """Run a Batch file or a table on this machine. The same command again resumes it.

    Files and the store may be paths or s3:// addresses.

    Exits with 0 if every row succeeded, 1 if the job could not finish, 2 if it was refused, 3 if some rows failed.
    """
    with on_signal(leave):
        result = run_job(
            input.address(), output, options, worker_options, store=store, stats=stats, observer=TerminalObserver()
        )
    for statistics in result.statistics:
        show_statistics(statistics, with_model=bool(options.checkpoints))
    print_message(labelled("Output", output))
    if not result.is_complete:
        raise WarmbatchError(
            "The token budget is spent. The output has the finished rows; a larger budget resumes the job."
        )
    failed = sum(each.rows.failed for each in result.statistics)
    total = sum(each.rows.total for each in result.statistics)
    raise typer.Exit(rows_exit(failed, total, options.max_failed))
