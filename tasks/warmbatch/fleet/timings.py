"""How often the fleet's processes do things, and how long they wait."""

import math
import os
from dataclasses import dataclass, fields

from warmbatch.jobs.runner.shard_runner import CHUNK_SECONDS
from warmbatch_worker.errors import Refused

VARIABLE = "WARMBATCH_TIMINGS"
LEASE_SECONDS = 20.0  # This is the default of --lease-seconds.


@dataclass(frozen=True)
class Timings:
    """Intervals in seconds. The defaults suit any fleet; tests shorten them to spend less time waiting."""

    # A worker stores a shard's finished rows this often.
    chunk_seconds: float = CHUNK_SECONDS
    # A process that submits a job holds a lease of this length while it stores the input.
    submit_lease_seconds: float = LEASE_SECONDS
    # The controller lists the jobs and the workers this often, unless it is asked to do so sooner.
    refresh_seconds: float = 3.0
    # The controller looks for expired jobs, files and workers this often.
    cleanup_seconds: float = 10.0
    # The controller removes the records that have outlived their jobs, and closes days of usage, this often.
    sweep_seconds: float = 3600.0
    # The controller adds a point to a job's timeline at most this often.
    timeline_seconds: float = 5.0
    # The controller checks a schedule this often while one of its runs is going.
    schedule_poll_seconds: float = 10.0
    # A consumer that leaves messages waiting for this long is stalled. It is twice Celery's longest reconnection delay.
    stalled_consumer_seconds: float = 60.0

    @classmethod
    def from_environment(cls) -> "Timings":
        """Return the defaults, changed as a variable such as `chunk_seconds=1,refresh_seconds=0.5` says."""
        names = [field.name for field in fields(cls)]
        changes = {}
        for entry in filter(str.strip, os.environ.get(VARIABLE, "").split(",")):
            name, _, text = (part.strip() for part in entry.partition("="))
            if name not in names:
                raise Refused(f"{VARIABLE} has no timing {name!r}; use one of {', '.join(names)}.")
            changes[name] = _positive_seconds(name, text)
        return cls(**changes)


def _positive_seconds(name: str, text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise Refused(f"In {VARIABLE}, {name} must be a number of seconds above 0; write it as {name}=0.5.")
    return seconds
