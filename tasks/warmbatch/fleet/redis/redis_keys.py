"""Every key in Redis. Losing any of them costs time and nothing else; docs/internals/fleet.md describes them."""

WORKERS = "warmbatch:workers"  # This hash has each worker's latest heartbeat, by name.
SUBMISSIONS = "warmbatch"  # Other applications submit jobs on this Celery queue.
SUBMISSIONS_UNACKED = "warmbatch:unacked"  # Celery keeps those messages here until they are stored.


def backlog(model: str) -> str:
    """Name the list that has an element for each unfinished shard of the model. The autoscaler counts them."""
    return f"warmbatch:backlog:{model}"


# The other keys carry their store's id, so that a process with the wrong --store gets no shard and never leads.


def backlogs(fleet: str) -> str:
    """Name the set of models that have a backlog."""
    return f"warmbatch:{fleet}:backlogs"


def controller(fleet: str) -> str:
    """Name the hash that has the leader's lease and the count of refresh requests."""
    return f"warmbatch:{fleet}:controller"


def wakeup(fleet: str) -> str:
    """Name the list, of at most one element, on which an idle leader waits."""
    return f"warmbatch:{fleet}:nudge"


def changed_jobs(fleet: str) -> str:
    """Name the set of the jobs that the leader should read again."""
    return f"warmbatch:{fleet}:changed"


def tasks(fleet: str) -> str:
    """Name the string that says which inputs and recipes the controllers should work on."""
    return f"warmbatch:{fleet}:tasks"


def queued_rows(fleet: str) -> str:
    """Name the hash that has the unfinished rows of each team and job."""
    return f"warmbatch:{fleet}:queued"


def stored_bytes(fleet: str, team: str) -> str:
    return f"warmbatch:{fleet}:stored:{team}"


def download(fleet: str, token: str) -> str:
    """Name the string that says, for a minute, which results a link gives."""
    return f"warmbatch:{fleet}:download:{token}"


def switches(fleet: str) -> str:
    """Name the string that says which workers should restart with another engine."""
    return f"warmbatch:{fleet}:switches"


def job(fleet: str, job_id: str) -> str:
    """Name the hash that has the job's progress, its leases, and the shard reports that are not in the progress yet."""
    return f"warmbatch:{fleet}:job:{job_id}"


def queue(fleet: str, model: str, variant: str) -> str:
    """Name the Celery queue of one worker group."""
    return f"warmbatch:{fleet}:queue:{model}:{variant}"
