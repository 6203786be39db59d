"""The commands that only read: `status`, `results`, `jobs`, `workers` and `usage`."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import msgspec

from warmbatch.cli.flags.common import ClientFlags, JobId, Json
from warmbatch.cli.output.progress import View
from warmbatch.cli.output.report import labelled, moment, statistics_lines
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.client.client import Status, WorkerInfo
from warmbatch.fleet.options import UsageOptions
from warmbatch.jobs.options import FormulaGuard
from warmbatch.jobs.progress.status import State
from warmbatch.jobs.usage import UsageLine
from warmbatch.storage.keys import DEFAULT_TEAM
from warmbatch.wording import row_count
from warmbatch_worker.config.fingerprint import precision_of
from warmbatch_worker.options import Option, positive

_INCIDENTS_SHOWN = 5
_WORKERS_SHOWN = 5


def status(job: JobId, *, json: Json = False, fleet: ClientFlags) -> None:
    """Show a job's state, what it waits for, and its statistics."""
    found = fleet.reading_client().job(job).status()
    if json:
        print_json(found)
        return
    for label, text in (*_status_lines(found), *statistics_lines(found)):
        print_result(labelled(label, text))
    for text in found.notes:
        print_result(labelled("Note", text))


def results(
    job: JobId,
    *,
    output: Annotated[
        str | None,
        Option(
            "A path or s3://…. The default is standard output.",
            metavar="FILE",
            flags=("-o", "--output", "--output-file"),
        ),
    ] = None,
    formula_guard: FormulaGuard = True,
    fleet: ClientFlags,
) -> None:
    """Write a job's results in input order. While it runs, it writes those that are finished."""
    handle = fleet.reading_client().job(job)
    total = handle.status().rows.total
    if output is not None:
        rows = handle.save(output, formula_guard=formula_guard)
    else:
        rows = 0
        for result in handle.results():
            sys.stdout.buffer.write(msgspec.json.encode(result.line) + b"\n")
            rows += 1
        sys.stdout.flush()
    if rows >= total:
        print_message(f"Wrote {row_count(rows)}.")
    else:
        print_message(f"Wrote the {rows:,} rows that are finished, of {total:,}.")


def jobs(
    *,
    label: Annotated[dict[str, str] | None, Option("List only jobs with this label.", metavar="NAME=VALUE")] = None,
    state: Annotated[State | None, Option("List only jobs in this state.")] = None,
    limit: Annotated[int, Option("The most jobs to list.", metavar="N", check=positive)] = 20,
    json: Json = False,
    fleet: ClientFlags,
) -> None:
    """List jobs, newest first."""
    matching = (job for job in fleet.reading_client().jobs(labels=label) if state in (None, job.state))
    shown = list(islice(matching, limit))
    if json:
        print_json(shown)
    elif shown:
        has_teams = any(job.team != DEFAULT_TEAM for job in shown)
        _print_rows([_job_row(job, has_teams) for job in shown])
    elif label or state:
        print_message("No job matches.")
    else:
        print_message("There are no jobs in this store; `warmbatch submit` makes one.")
    if next(matching, None):
        print_message(f"These are the newest {limit:,}; --limit shows more.")


def workers(*, json: Json = False, fleet: ClientFlags) -> None:
    """List the workers. Those that failed or were lost stay for a day."""
    found = fleet.client().workers()
    if json:
        print_json(found)
    elif found:
        _print_rows([_worker_row(worker) for worker in found])
        for worker in found:
            if failure := worker.last_failure:
                print_result(f"Last failure of {worker.name}, at {moment(failure.at)}: {failure.message}")
    else:
        print_message("There are no workers; `warmbatch worker --model NAME` starts one.")


def usage(*, options: UsageOptions, json: Json = False, fleet: ClientFlags) -> None:
    """Show what each team has used on each day. A job counts when it ends."""
    lines = fleet.backend().usage(options)
    if json:
        print_json(lines)
    elif lines:
        _print_rows([_usage_row(line, options.label) for line in lines])
    else:
        print_message("No job has ended in that time.")


def _usage_row(line: UsageLine, label: str | None) -> dict[str, str]:
    used = line.usage
    return {
        "TEAM": line.team,
        "DAY": line.day,
        **({"LABEL": line.label or ""} if label else {}),
        "JOBS": f"{used.jobs:,}",
        "ROWS": f"{used.rows:,}",
        "INPUT TOKENS": f"{used.input_tokens:,}",
        "OUTPUT TOKENS": f"{used.output_tokens:,}",
        "WORKER-SECONDS": f"{used.worker_seconds:,.1f}",
    }


def _print_rows(rows: list[dict[str, str]]) -> None:
    print_table([list(rows[0]), *(list(row.values()) for row in rows)])


def _job_row(job: Status, with_team: bool) -> dict[str, str]:
    row = {
        "JOB": job.job,
        "STATE": _state(job),
        "ROWS": _counts(job),
        "MODEL": job.model.name,
        "PRIORITY": str(job.priority),
        "CREATED": moment(job.created_at),
    }
    if with_team:
        row["TEAM"] = job.team
    row["LABELS"] = _labels(job)
    return row


def _worker_row(worker: WorkerInfo) -> dict[str, str]:
    return {
        "WORKER": worker.name,
        "STATE": f"{worker.state} ({worker.phase})" if worker.phase else worker.state,
        "MODEL": worker.model,
        "VERSION": (worker.weights or worker.model_version)[:10],
        "DTYPE": precision_of(worker.dtype, worker.variant),
        "DEVICE": worker.device,
        "SHARDS": str(worker.shards),
        "ROWS": f"{worker.rows:,}",
        "SEEN": moment(worker.seen_at),
    }


def _status_lines(job: Status) -> Iterator[tuple[str, str]]:
    shards = job.shards
    workers = [f"{each.worker} ({row_count(each.rows)})" for each in job.workers[:_WORKERS_SHOWN]]
    if len(job.workers) > _WORKERS_SHOWN:
        workers.append(f"{len(job.workers) - _WORKERS_SHOWN:,} more")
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
        "Workers": ", ".join(workers),
    }
    yield from ((label, str(text)) for label, text in lines.items() if text)
    for incident in job.incidents[:_INCIDENTS_SHOWN]:
        when = f" at {moment(incident.at)}" if incident.at else ""
        yield "Ran again", f"shard {incident.shard}, after {incident.worker}{when}: {incident.cause}"
    if shards.repeated > _INCIDENTS_SHOWN:
        yield "Ran again", f"{shards.repeated - _INCIDENTS_SHOWN:,} more"


def _state(job: Status) -> str:
    return f"{job.state} (paused)" if job.paused else job.state


def _counts(job: Status) -> str:
    return f"{job.rows.succeeded:,}/{job.rows.total:,}" + (f", {job.rows.failed:,} failed" if job.rows.failed else "")


def _labels(job: Status) -> str:
    return ", ".join(f"{name}={value}" for name, value in job.labels.items())
