"""The commands that start a job on the fleet, or wait for one: `submit`, `retry` and `wait`."""

import shlex
from dataclasses import dataclass
from typing import NoReturn

import typer

from warmbatch.cli.exits import on_signal, rows_exit
from warmbatch.cli.flags.common import ClientFlags, InputFlags, JobId, Stats, Timeout, Wait
from warmbatch.cli.output.progress import View, showing
from warmbatch.cli.output.report import labelled, show_statistics
from warmbatch.cli.output.terminal import print_message, print_result
from warmbatch.client.client import Job, Refused, Status, WarmbatchError
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.jobs.formats.base import JobFormat
from warmbatch.jobs.formats.batch import BATCH
from warmbatch.jobs.formats.registry import format_for_options, format_in_statistics
from warmbatch.jobs.results.statistics_file import check_statistics_file, write_statistics
from warmbatch.notes import collecting_notes, note
from warmbatch.storage.addresses import is_remote
from warmbatch.wording import row_count


@collecting_notes()
def submit(
    input: InputFlags,
    *,
    wait: Wait = False,
    timeout: Timeout = None,
    stats: Stats = None,
    fleet: ClientFlags,
    options: SubmitOptions,
) -> None:
    """Hand a Batch file or a table to the fleet. It prints the job's id."""
    address = input.address()
    follow_up = _FollowUp(wait=wait, timeout=timeout, output=options.output, stats=stats, is_by_api=bool(fleet.url))
    follow_up.check(format_for_options(options))
    with on_signal(_leave_unsubmitted):
        backend = fleet.backend()
        job_id = backend.submit(address, options.model_copy(update={"output": follow_up.fleet_output}))
    follow_up.follow(Job(backend, job_id))


@collecting_notes()
def retry(
    job: JobId,
    *,
    options: RetryOptions,
    wait: Wait = False,
    timeout: Timeout = None,
    stats: Stats = None,
    fleet: ClientFlags,
) -> None:
    """Retry a job's failed rows as a new job. It prints that job's id, whose results are the whole merged set."""
    follow_up = _FollowUp(wait=wait, timeout=timeout, output=options.output, stats=stats, is_by_api=bool(fleet.url))
    backend = fleet.backend()
    parent = Job(backend, job)
    follow_up.check(format_in_statistics(parent.status()))
    with on_signal(_leave_unsubmitted):
        job_id = backend.retry(parent.id, options.model_copy(update={"output": follow_up.fleet_output}))
    follow_up.follow(Job(backend, job_id))


@collecting_notes()
def wait(job: JobId, *, timeout: Timeout = None, stats: Stats = None, fleet: ClientFlags) -> None:
    """Wait for a job to end. Exits with 0 if every row succeeded, 3 if some failed, and 1 if it did not complete."""
    follow_up = _FollowUp(wait=True, timeout=timeout, output=None, stats=stats, is_by_api=bool(fleet.url))
    follow_up.check(BATCH)  # It writes no output, so any format will do.
    follow_up.wait_for(fleet.client().job(job))


@dataclass(frozen=True)
class _FollowUp:
    """What the command does once there is a job."""

    wait: bool
    timeout: float | None
    output: str | None
    stats: str | None
    is_by_api: bool

    @property
    def fleet_output(self) -> str | None:
        """Return the output if the fleet writes it."""
        return self.output if self.output and is_remote(self.output) and not self.is_by_api else None

    @property
    def _own_output(self) -> str | None:
        """Return the output if this command writes it."""
        return None if self.fleet_output else self.output

    def check(self, job_format: JobFormat) -> None:
        if self.output is not None:
            job_format.check_output(self.output)
        check_statistics_file(self.stats)
        if self.wait:
            return
        if self._own_output is not None and self.is_by_api:
            raise Refused(f"Through the API, this command has to write {self.output} itself; add --wait.")
        if self._own_output is not None:
            raise Refused(
                f"The fleet cannot write {self.output} on this machine; add --wait, or give an s3:// address."
            )
        if self.timeout is not None or self.stats is not None:
            raise Refused("--timeout and --stats are for waiting; add --wait.")

    def follow(self, job: Job) -> None:
        print_result(job.id)
        status = job.status()
        destination = f", for {status.output}" if status.output else ""
        print_message(f"Job {job.id}: {_rows_to_run(status)} on {status.model.name}{destination}.")
        if self.wait:
            self.wait_for(job)
        elif status.is_blocked:
            print_message(f"It is waiting for {status.waiting_for}.")

    def wait_for(self, job: Job) -> NoReturn:
        def leave(signal_number: int) -> NoReturn:
            print_message(f"Interrupted. The job goes on: `warmbatch wait {job.id}` comes back to it.")
            if self._own_output:
                print_message(
                    f"Then `warmbatch results {job.id} -o {shlex.quote(self._own_output)}` writes the output."
                )
            raise SystemExit(128 + signal_number)

        with on_signal(leave):
            status = _watch(job, self.timeout)
            show_statistics(status)
            if self.stats:
                write_statistics(self.stats, status)
            if self._own_output and status.rows.total:
                job.save(self._own_output)
        output = self._own_output or (None if status.state == "failed" else status.output)
        if output and status.rows.total:
            print_message(labelled("Output", output))
        if status.state != "completed":
            ending = "was cancelled" if status.state == "cancelled" else status.state
            raise WarmbatchError(f"Job {job.id} {ending}. {status.error or ''}".strip())
        raise typer.Exit(rows_exit(status.rows.failed, status.rows.total, status.max_failed))


def _rows_to_run(status: Status) -> str:
    if status.state == "validating":
        return "its rows, once they are checked,"
    rows = row_count(status.rows.total - status.rows.reused)
    if status.retry_of:
        return f"{rows} to retry"
    if status.rows.reused:
        return f"{rows} ({status.rows.reused:,} more are reused)"
    return rows


def _watch(job: Job, timeout: float | None) -> Status:
    view = View()
    told: object = None

    def show(status: Status) -> None:
        nonlocal view, told
        view = View.of(status)
        for text in status.notes:
            note(text)
        # The countdown is left out, so that its every tick is not a new reason.
        reasons = [(reason.kind, reason.detail) for reason in status.wait_reasons] if status.is_blocked else None
        if reasons is not None and reasons != told:
            print_message(f"Waiting for {status.waiting_for}.")
        told = reasons

    with showing(lambda: view):
        return job.wait(timeout, show)


def _leave_unsubmitted(signal_number: int) -> NoReturn:
    print_message(
        "Interrupted. A job whose input was not stored whole never runs; `warmbatch jobs` shows whether it was."
    )
    raise SystemExit(128 + signal_number)
