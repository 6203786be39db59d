"""The flags of the fleet's commands, each defined once."""

import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from warmbatch.cli.flags.options import count, repeated
from warmbatch.cli.output.logs import LogFormat
from warmbatch.fleet.options import seconds
from warmbatch.jobs.progress.status import State
from warmbatch_worker.config.settings import DtypeName
from warmbatch_worker.errors import Refused


def parse_labels(pairs: list[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs or []):
        if not name or not equals or name in labels:
            raise Refused(f"Each --label must be NAME=VALUE with a name of its own, which {name + equals!r} is not.")
        labels[name] = value
    return labels


def both_required(store: str | None, broker: str | None) -> tuple[str, str]:
    if not store or not broker:
        raise Refused(
            "Give --store and --broker, or set WARMBATCH_STORE and WARMBATCH_BROKER; `warmbatch up` makes both."
        )
    return store, broker


def parse_duration(flag: str, text: str) -> float:
    try:
        return float(seconds(text))
    except ValueError as error:
        raise Refused(f"{flag} {error}, not {text!r}.") from None


def _seconds(least: float, help: str) -> typer.models.OptionInfo:
    def check(value: float | None) -> float | None:
        if value is not None and not (least <= value < 1e9 and math.isfinite(value)):
            raise typer.BadParameter(f"give seconds from {least} up")
        return value

    option: typer.models.OptionInfo = Option(callback=check, metavar="SECONDS", help=help)
    return option


JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id that `submit` printed.")]
Store = Annotated[str | None, Option(metavar="PLACE", help="Where jobs are kept: a directory or s3://bucket/prefix.")]
Broker = Annotated[str | None, Option(metavar="URL", help="Redis: redis://, rediss:// or sentinel://.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

FleetOutput = Annotated[
    str | None,
    Option(
        "-o",
        "--output",
        "--output-file",
        metavar="FILE",
        help="s3://…, which the fleet writes; or a path, with --wait.",
    ),
]
ResultsOutput = Annotated[
    str | None, Option("-o", "--output", metavar="FILE", help="A path or s3://…; standard output by default.")
]
Wait = Annotated[bool, Option("--wait", help="Wait for the job to end, and exit as `wait` does.")]
Timeout = Annotated[float | None, _seconds(0, "Stop waiting after that long, with status 1. The job goes on.")]
JobModel = Annotated[str | None, Option(metavar="NAME", help="The name that workers serve; replaces the rows' model.")]
JobRevision = Annotated[str | None, Option(metavar="REF", help="Only workers with this --revision, or this commit.")]
JobAdapters = Annotated[  # WARMBATCH_ADAPTER belongs to workers.
    list[str] | None,
    Option(metavar="NAME", help="One of the workers' adapters that rows choose. Repeat it.", allow_from_autoenv=False),
]
JobDtype = Annotated[DtypeName, Option(help="Only workers with this dtype; auto takes the first worker's.")]
Priority = Annotated[int | None, Option(metavar="N", help="From -1000 to 1000, higher first; 0 by default.")]
Labels = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="A label to find the job by. Repeat it for more.")
]
Deadline = Annotated[str | None, Option(metavar="TIME", help="Expire the job after that long, such as 90m or 8h.")]
Retention = Annotated[str | None, Option(metavar="TIME", help="Delete the job that long after it ends, such as 7d.")]
IdempotencyKey = Annotated[str | None, Option(metavar="KEY", help="Submitting again with this key gives the same job.")]
Team = Annotated[str | None, Option(metavar="NAME", help="The team that sees it through the API; else `default`.")]
CutOff = Annotated[bool, Option("--cut-off", help="Rerun the rows cut off at their limit instead; needs --max-tokens.")]
WithRetries = Annotated[bool, Option("--with-retries", help="Also delete the jobs that retried it.")]
LabelFilter = Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="Only jobs with this label.")]
StateFilter = Annotated[State | None, Option(help="Only jobs in this state.")]
Limit = Annotated[int, count("The most jobs to list.")]

WorkerModel = Annotated[
    str, Option(metavar="NAME", help="A hub id, a folder, or an s3:// address that `stage` filled.")
]
ServedModelName = Annotated[str | None, Option(metavar="NAME", help="The name that jobs ask for; --model by default.")]
FollowWeights = Annotated[bool, Option("--follow-weights", help="Take what `warmbatch weights publish` stores.")]
WaitForWeights = Annotated[bool, Option("--wait-for-weights", help="The same, and load none of --model's own.")]
StallSeconds = Annotated[float, _seconds(1, "A step that long fails /healthz, and twice that ends the worker.")]
LeaseSeconds = Annotated[float, _seconds(1, "How long a silent process keeps its work. Give all the same.")]
MatchWait = Annotated[str, Option(metavar="TIME", help="Fail a job whose model has workers, none matching, that long.")]
Schedules = Annotated[
    str | None, Option(metavar="FILE", help="Keep the declared schedules as this YAML file has them.")
]
ServiceAccount = Annotated[Path | None, Option(metavar="DIR", help="In a pod: with it, have idle workers go first.")]
Port = Annotated[int | None, Option(min=1, max=65535, metavar="P", help="Serve /healthz, /readyz and /metrics there.")]
Host = Annotated[str | None, Option(metavar="ADDRESS", help="Where --port listens; 127.0.0.1 by default.")]
Logs = Annotated[LogFormat, Option(help="json writes one object a line.")]

TRIAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TrialModels = Annotated[
    list[str] | None, repeated("NAME", f"A model to serve; {TRIAL_MODEL} by default. Repeat it for more.")
]
TrialFolder = Annotated[Path, Option(metavar="DIR", help="Keeps the trial's jobs, and its settings in DIR/env.")]
TrialS3 = Annotated[bool, Option("--s3", help="Keep jobs in a MinIO server instead of a directory.")]
TrialPort = Annotated[int | None, Option(min=1, max=65535, metavar="P", help="The API's; a free one by default.")]
TrialWorkers = Annotated[int, count("The number of workers for each model. They share the cores.")]
