"""Every key in Redis. Losing any of them costs time and nothing else; docs/internals/fleet.md describes them."""

WORKERS = "warmbatch:workers"  # A hash of each worker's last word, by name.
SUBMISSIONS = "warmbatch"  # The Celery queue on which other applications submit jobs.
SUBMISSIONS_UNACKED = "warmbatch:unacked"  # Where Celery keeps those messages until they are stored.


def backlog(model: str) -> str:
    """A list as long as the model has unfinished shards, for the autoscaler."""
    return f"warmbatch:backlog:{model}"


# The rest carry their store's id, so that a process with the wrong --store gets no shard and no lead.


def backlogs(fleet: str) -> str:
    """The set of models that have a backlog."""
    return f"warmbatch:{fleet}:backlogs"


def controller(fleet: str) -> str:
    """A hash with the leader's lease, and a counter that tells it to look at the store at once."""
    return f"warmbatch:{fleet}:controller"


def wakeup(fleet: str) -> str:
    """A list of at most one element, which an idle leader waits for."""
    return f"warmbatch:{fleet}:nudge"


def job(fleet: str, job_id: str) -> str:
    """A hash with the job's tally, its leases, and the news from shards that are not in the tally yet."""
    return f"warmbatch:{fleet}:job:{job_id}"


def queue(fleet: str, model: str, variant: str) -> str:
    """The Celery queue of the workers that serve one model alike."""
    return f"warmbatch:{fleet}:queue:{model}:{variant}"
