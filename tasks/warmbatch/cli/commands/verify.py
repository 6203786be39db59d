"""`warmbatch verify`: whether each engine gives right answers on this machine, and how fast."""

from typing import Annotated

import typer

from warmbatch.cli.exits import Exit, abandon_at_once, on_signal
from warmbatch.cli.flags.common import FleetFlags, InputFlags, ModelName, Rounds, SampleOptions
from warmbatch.cli.output.terminal import print_message, print_result
from warmbatch.cli.output.trials_report import as_markdown, show_trials, verdict
from warmbatch.comparison.sample import open_sample
from warmbatch.comparison.verification import Verification, verify_machine
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage import records
from warmbatch.storage.addresses import file_at
from warmbatch_worker.options import Option, option_name


def verify(
    *,
    sample: InputFlags,
    model: ModelName,
    report: Annotated[
        str, Option("The report, in Markdown, or in JSON if the name ends with .json.", metavar="FILE")
    ] = "report.md",
    rounds: Rounds = 1,
    options: SampleOptions,
    worker_options: WorkerOptions,
    fleet: FleetFlags,
) -> None:
    """Try every engine on this machine, and write a report.

    It checks the machine, and then runs each engine and mode on a sample of your rows.

    INPUT is the sample, of which the first 1,000 rows are taken unless you give --limit. It and the report may be
    paths or s3:// addresses.

    Exits with 0 if all went well, 1 if a check or an engine failed, 2 if it was refused, 3 if every engine failed rows.
    """
    file_at(report).check_writable(option_name("report"))
    with on_signal(abandon_at_once), open_sample(sample.address(), model, options, worker_options) as opened:
        for found in verify_machine(opened, worker_options, fleet.store, fleet.broker, rounds):
            _write_report(report, found)  # After every step, so that a pod which is killed leaves what it has.
    for finding in found.findings:
        print_result(str(finding))
    if found.trials:
        show_trials(found.trials)
    print_result(verdict(found))
    print_message(f"The report is in {report}.")
    raise typer.Exit(_exit_status(found))


def _write_report(address: str, found: Verification) -> None:
    is_json = address.lower().endswith(".json")
    with file_at(address).replace_whole(option_name("report")) as stream:
        stream.write(records.encode_indented(found) if is_json else as_markdown(found).encode())


def _exit_status(found: Verification) -> Exit:
    if found.has_fault:
        return Exit.UNFINISHED
    has_whole_answer = any(trial.figures and not trial.figures.failed for trial in found.trials)
    return Exit.SUCCEEDED if has_whole_answer else Exit.ROWS_FAILED
