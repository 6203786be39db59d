"""The trace of a job's lost workers, and of the shards that had to run again."""

from dataclasses import dataclass

from warmbatch.concurrency import in_parallel
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record

MAX_INCIDENTS = 100
WORKER_LOST = "The worker died or stopped answering"


@dataclass(frozen=True)
class Incident:
    shard: int
    worker: str
    cause: str
    at: float | None  # When it was noticed.


class _StoredAttempt(Record, frozen=True):
    """The part of an attempt's record that people need."""

    worker: str
    cause: str = WORKER_LOST
    excused: bool = False
    at: float | None = None


def read_incidents(store: Store, job_id: str) -> tuple[int, list[Incident]]:
    """Return how many attempts at the job's shards have failed, and the first of them by shard."""
    prefix = keys.job_attempts(job_id)
    listed = list(store.list(prefix))
    first = listed[:MAX_INCIDENTS]
    attempts = in_parallel(lambda key: records.read(store, key, _StoredAttempt), first)
    incidents = [
        Incident(int(key.removeprefix(prefix).partition("/")[0]), attempt.worker, attempt.cause, attempt.at)
        for key, attempt in zip(first, attempts, strict=True)
        if attempt and not attempt.excused
    ]
    return len(incidents) + len(listed) - len(first), incidents
