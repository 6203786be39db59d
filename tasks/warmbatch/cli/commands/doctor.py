"""`warmbatch doctor`: whether this machine is fit to be a worker, and what to fix."""

from typing import Annotated

import typer

from warmbatch.cli.exits import Exit, abandon_at_once, on_signal
from warmbatch.cli.flags.common import FleetFlags, Json
from warmbatch.cli.output.terminal import print_json, print_result
from warmbatch.doctor import run_checks
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.options import Option


def doctor(
    *,
    model: Annotated[str | None, Option("Check that this model can run, and fits.", metavar="NAME")] = None,
    worker_options: WorkerOptions,
    fleet: FleetFlags,
    json: Json = False,
) -> None:
    """Check a machine, and say what to fix. That covers the libraries, device, model's memory, store and Redis.

    Give it a worker's flags. It loads no weights, and exits with 1 if a check failed.
    """
    findings = []
    with on_signal(abandon_at_once):
        for finding in run_checks(model, worker_options, fleet.store, fleet.broker):
            findings.append(finding)
            if not json:
                print_result(str(finding))
    if json:
        print_json(findings)
    raise typer.Exit(Exit.UNFINISHED if any(finding.state == "failed" for finding in findings) else Exit.SUCCEEDED)
