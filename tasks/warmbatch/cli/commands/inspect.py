"""The commands that only read: `status`, `results`, `jobs` and `workers`."""

import sys
from collections.abc import Iterator
from itertools import islice

import msgspec

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.connection import ConnectionFlags, with_place
from warmbatch.cli.output.progress import View
from warmbatch.cli.output.report import labelled, moment, statistics_lines
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.client.client import Status
from warmbatch.storage.keys import DEFAULT_TEAM

_WORKERS_SHOWN = 5


@with_place
def status(
    job: fleet.JobId,
    *,
    json: fleet.Json = False,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Show a job's state, what it waits for, and its statistics."""
    found = place.client().job(job).status()
    if json:
        print_json(found)
        return
    for label, text in (*_status_lines(found), *statistics_lines(found)):
        print_result(labelled(label, text))
    for text in found.notes:
        print_result(labelled("Note", text))


@with_place
def results(
    job: fleet.JobId,
    *,
    output: fleet.ResultsOutput = None,
    formula_guard: options.FormulaGuard = True,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """Write a job's results in input order. While it runs, it writes those that are finished."""
    handle, rows = place.client().job(job), 0
    total = handle.status().rows.total
    if output is not None:
        rows = handle.save(output, formula_guard=formula_guard)
    else:
        for rows, result in enumerate(handle.results(), 1):  # noqa: B007 (the last one is the count)
            sys.stdout.buffer.write(msgspec.json.encode(result.line) + b"\n")
        sys.stdout.flush()
    print_message(
        f"Wrote {rows:,} rows." if rows >= total else f"Wrote the {rows:,} rows that are finished, of {total:,}."
    )


@with_place
def jobs(
    *,
    label: fleet.LabelFilter = None,
    state: fleet.StateFilter = None,
    limit: fleet.Limit = 20,
    json: fleet.Json = False,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """List jobs, newest first."""
    matching = (job for job in place.client().jobs(labels=fleet.parse_labels(label)) if state in (None, job.state))
    shown = list(islice(matching, limit))
    if json:
        print_json(shown)
    elif shown:
        has_teams = any(job.team != DEFAULT_TEAM for job in shown)
        rows = (
            [
                job.job,
                _state(job),
                _counts(job),
                job.model.name,
                str(job.priority),
                moment(job.created_at),
                *[job.team] * has_teams,
                _labels(job),
            ]
            for job in shown
        )
        print_table([["JOB", "STATE", "ROWS", "MODEL", "PRIORITY", "CREATED", *["TEAM"] * has_teams, "LABELS"], *rows])
    else:
        print_message(
            "No job matches." if label or state else "There are no jobs in this store; `warmbatch submit` makes one."
        )
    if next(matching, None):
        print_message(f"These are the newest {limit:,}; --limit shows more.")


@with_place
def workers(
    *,
    json: fleet.Json = False,
    place: ConnectionFlags,
    config: options.Config = None,
) -> None:
    """List the workers. Those that failed or were lost stay for a day."""
    found = place.client().workers()
    if json:
        print_json(found)
    elif found:
        rows = (
            [
                w.name,
                f"{w.state} ({w.phase})" if w.phase else w.state,
                w.model,
                (w.weights or w.model_version)[:10],
                w.dtype,
                w.device,
                str(w.shards),
                f"{w.rows:,}",
                moment(w.seen_at),
            ]
            for w in found
        )
        print_table([["WORKER", "STATE", "MODEL", "VERSION", "DTYPE", "DEVICE", "SHARDS", "ROWS", "SEEN"], *rows])
        for name, failure in ((worker.name, worker.last_failure) for worker in found):
            if failure:
                print_result(f"Last failure of {name}, at {moment(failure.at)}: {failure.message}")
    else:
        print_message("There are no workers; `warmbatch worker --model NAME` starts one.")


def _status_lines(job: Status) -> Iterator[tuple[str, str]]:
    shards = job.shards
    makers = [f"{share.worker} ({share.rows:,} rows)" for share in job.workers]
    others = [f"{len(makers) - _WORKERS_SHOWN:,} more"] * (len(makers) > _WORKERS_SHOWN)
    lines = {
        "Job": job.job + (f", a retry of {job.retry_of}" if job.retry_of else ""),
        "State": _state(job),
        "Error": job.error,
        "Waiting for": job.waiting_for,
        "Model": " at ".join(filter(None, [job.model.name, job.model.version])),
        "Created": moment(job.created_at),
        "Deadline": job.expires_at and moment(job.expires_at),
        "Ended": job.ended_at and moment(job.ended_at),
        "Priority": job.priority,
        "Team": job.team != DEFAULT_TEAM and job.team,
        "Labels": _labels(job),
        "Output": job.output,
        "Progress": not job.is_final and View.of(job),
        "Shards": shards.total and f"{shards.total:,}: {shards.finished:,} finished, {shards.running:,} running",
        "Workers": ", ".join(makers[:_WORKERS_SHOWN] + others),
    }
    return ((label, str(text)) for label, text in lines.items() if text)


def _state(job: Status) -> str:
    return f"{job.state} (paused)" if job.paused else job.state


def _counts(job: Status) -> str:
    return f"{job.rows.succeeded:,}/{job.rows.total:,}" + (f", {job.rows.failed:,} failed" if job.rows.failed else "")


def _labels(job: Status) -> str:
    return ", ".join(f"{name}={value}" for name, value in job.labels.items())
