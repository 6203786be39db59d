"""Why a job is not running, as data for programs and as words for people."""

import shlex
from typing import Literal, assert_never

from msgspec import Struct

from warmbatch.jobs.records import JobRecord

NO_CONTROLLER = "a controller: start `warmbatch controller` with the same --store and --broker"

WaitKind = Literal[
    "run_command",  # The job belongs to `warmbatch run`, and not to the fleet.
    "resume",  # The job is paused.
    "controller",
    "redis",
    "store",  # The store has just failed a worker that tried to run the job.
    "worker",  # No worker serves the job's model.
    "worker_warm_up",
    "matching_worker",  # Workers serve the model, but none in the way that the job needs.
    "turn",  # Nothing is wrong: the workers are busy with other jobs.
]


class WaitReason(Struct, frozen=True, omit_defaults=True):
    kind: WaitKind
    detail: str | None = None  # This is for people. Programs go by the kind.
    fails_in_seconds: float | None = None  # The job fails then, unless a worker that matches has come.


def describe_wait(job: JobRecord, reasons: list[WaitReason]) -> str | None:
    """Return the words that follow "waiting for", or None if the job waits for nothing."""
    return "; and ".join(_describe(job, reason) for reason in reasons) or None


def _describe(job: JobRecord, reason: WaitReason) -> str:
    detail = f" ({reason.detail.rstrip('.')})" if reason.detail else ""
    match reason.kind:
        case "run_command":
            return "the `warmbatch run` command that began it"
        case "resume":
            return f"`warmbatch resume {job.id}`"
        case "controller":
            return NO_CONTROLLER
        case "redis":
            return f"Redis{detail}"
        case "store":
            return f"the store{detail}"
        case "worker":
            return f"a worker: start `warmbatch worker --model {shlex.quote(job.model)}`{detail}"
        case "worker_warm_up":
            return f"a worker for {job.model} to warm up"
        case "matching_worker":
            text = f"a worker that matches: {reason.detail}"
            if reason.fails_in_seconds is not None:
                text += f"; without one it fails in {reason.fails_in_seconds:,.0f} s"
            return text
        case "turn":
            return "its turn on a worker"
    assert_never(reason.kind)
