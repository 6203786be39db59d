"""`warmbatch plan`: check and estimate a job, and generate nothing."""

from typing import Annotated

from warmbatch.cli.exits import abandon_at_once, on_signal
from warmbatch.cli.flags.common import InputFlags, Json
from warmbatch.cli.flags.generator import Without
from warmbatch.cli.output.plan_report import show_plan
from warmbatch.cli.output.terminal import print_json
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.local.jobs import LocalInputOptions
from warmbatch.local.plan import history_store, plan_job
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.options import Option


def plan(
    *,
    input: InputFlags,
    json: Json = False,
    output: Annotated[
        str | None,
        Option(
            "The output that `run` would get. It decides the default store, and which rows are reused.",
            metavar="FILE",
            flags=("-o", "--output", "--output-file"),
        ),
    ] = None,
    store: Annotated[
        str | None,
        Option(
            "Where earlier jobs and the calibrated engine are kept. The default is .warmbatch/, here or beside -o.",
            metavar="PLACE",
        ),
    ] = None,
    options: Annotated[LocalInputOptions, Without("adapters", "max_failed", "shard_rows")],
    worker_options: WorkerOptions,
) -> None:
    """Check an input, count its tokens and estimate its time. It loads no weights and writes nothing."""
    history = history_store(store, output, options)
    with on_signal(abandon_at_once):
        job_plan = plan_job(input.address(), options, worker_options, history, output)
    if json:
        print_json(job_plan)
    else:
        show_plan(job_plan, format_for_options(options).row_terms, str(history))
