"""The commands that start a job on the fleet, or wait for one: `submit`, `retry` and `wait`."""

import os
import shlex
from dataclasses import dataclass
from typing import NoReturn

import typer

from warmbatch.cli.exits import on_signal, rows_exit
from warmbatch.cli.files import check_writable, one_input, write_statistics
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.connection import ConnectionFlags, with_place
from warmbatch.cli.flags.input_flags import InputFlags, with_input_flags
from warmbatch.cli.output.progress import View, showing
from warmbatch.cli.output.report import labelled, show_statistics
from warmbatch.cli.output.terminal import print_message, print_result
from warmbatch.client.client import Job, Refused, Status, WarmbatchError
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.notes import collecting_notes, note
from warmbatch.storage.addresses import file_at, is_remote


@with_input_flags
@with_place
@collecting_notes()
def submit(
    input: options.Input = None,
    *,
    input_file: options.InputFile = None,
    output: fleet.FleetOutput = None,
    wait: fleet.Wait = False,
    model: fleet.JobModel = None,
    revision: fleet.JobRevision = None,
    dtype: fleet.JobDtype = "auto",
    adapter: fleet.JobAdapters = None,
    seed: options.Seed = 0,
    asked: InputFlags,
    max_failed: options.MaxFailed = None,
    shard_rows: options.ShardRows = None,
    priority: fleet.Priority = None,
    label: fleet.Labels = None,
    deadline: fleet.Deadline = None,
    retention: fleet.Retention = None,
    idempotency_key: fleet.IdempotencyKey = None,
    team: fleet.Team = None,
    timeout: fleet.Timeout = None,
    stats: options.Stats = None,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Hand a Batch file or a table to the fleet. It prints the job's id."""
    batch, ending = one_input(input, input_file), _Ending(wait, timeout, output, stats, place)
    values = asked.values()
    ending.check(check_options(InputOptions, values).is_table)
    with on_signal(_leave_unsubmitted):
        job = place.client().submit(
            batch,
            model=model,
            revision=revision,
            dtype=None if dtype == "auto" else dtype,
            adapters=adapter,
            output=ending.fleet_output,
            seed=seed,
            max_failed=max_failed,
            shard_rows=shard_rows,
            priority=priority or 0,
            labels=fleet.parse_labels(label),
            deadline=deadline,
            retention=retention,
            idempotency_key=idempotency_key,
            team=team,
            **values,
        )
    ending.follow(job)


@with_place
@collecting_notes()
def retry(
    job: fleet.JobId,
    *,
    cut_off: fleet.CutOff = False,
    max_tokens: options.MaxTokens = None,
    output: fleet.FleetOutput = None,
    wait: fleet.Wait = False,
    priority: fleet.Priority = None,
    deadline: fleet.Deadline = None,
    timeout: fleet.Timeout = None,
    stats: options.Stats = None,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Rerun a job's failed rows as a new job. It prints that job's id, whose results are the whole merged set."""
    ending = _Ending(wait, timeout, output, stats, place)
    parent = place.client().job(job)
    ending.check(parent.status().table is not None)
    with on_signal(_leave_unsubmitted):
        child = parent.retry(
            cut_off=cut_off, max_tokens=max_tokens, output=ending.fleet_output, priority=priority, deadline=deadline
        )
    ending.follow(child)


@with_place
@collecting_notes()
def wait(
    job: fleet.JobId,
    *,
    timeout: fleet.Timeout = None,
    stats: options.Stats = None,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Wait for a job to end. Exits with 0 if every row succeeded, 3 if some failed, and 1 if it did not complete."""
    ending = _Ending(True, timeout, None, stats, place)
    ending.check(is_table=False)
    ending.wait_for(place.client().job(job))


@dataclass(frozen=True)
class _Ending:
    """What the command does once there is a job."""

    wait: bool
    timeout: float | None
    output: str | None
    stats: str | None
    place: ConnectionFlags

    @property
    def fleet_output(self) -> str | None:
        return self.output if self.output and is_remote(self.output) and not self.place.url else None

    @property
    def _own_output(self) -> str | None:
        return None if self.fleet_output else self.output

    def check(self, is_table: bool) -> None:
        check_writable(self.output, self.stats, is_table)
        if self.wait:
            return
        if self._own_output is not None and self.place.url:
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
        rows = f"{status.rows.total - status.rows.reused:,} rows" + (" to retry" if status.retry_of else "")
        rows += f" ({status.rows.reused:,} more are reused)" * bool(status.rows.reused and not status.retry_of)
        rows = "its rows, once they are checked," if status.state == "validating" else rows
        print_message(
            f"Job {job.id}: {rows} on {status.model.name}" + (f", for {status.output}." if status.output else ".")
        )
        if self.wait:
            self.wait_for(job)
        elif status.waiting_for and not status.waiting_for.startswith("its turn"):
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
                write_statistics(file_at(self.stats), status)
            if self._own_output and status.rows.total:
                job.save(self._own_output)
        if status.rows.total and (output := self._own_output or (status.state != "failed" and status.output)):
            print_message(labelled("Output", os.fspath(output)))
        if status.state != "completed":
            raise WarmbatchError(
                f"Job {job.id} {'was ' * (status.state == 'cancelled')}{status.state}. {status.error or ''}".strip()
            )
        raise typer.Exit(rows_exit(status.rows.failed, status.rows.total, status.max_failed))


def _watch(job: Job, timeout: float | None) -> Status:
    view, told = View(0, 0, 0, 0.0, 0.0), ""

    def show(status: Status) -> None:
        nonlocal view, told
        view = View.of(status)
        for text in status.notes:
            note(text)
        need = (status.waiting_for or "its turn").partition("; without one")[0]
        if need != told and not need.startswith("its turn"):
            print_message(f"Waiting for {status.waiting_for}.")
        told = need

    with showing(lambda: view):
        return job.wait(timeout, show)


def _leave_unsubmitted(signal_number: int) -> NoReturn:
    print_message(
        "Interrupted. A job whose input was not stored whole never runs; `warmbatch jobs` shows whether it was."
    )
    raise SystemExit(128 + signal_number)
