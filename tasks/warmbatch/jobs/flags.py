"""Flags are small keys that say whether a submitted job is open, paused or to be stopped.

One listing shows the flags of all jobs that are not over.
"""

from collections import defaultdict

from warmbatch.jobs.records import FinalState
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record

OPEN = "open"  # It is set before the job's first record, and removed after its last.
PAUSED = "paused"
STOP_REASON = "verdict"


class StopReason(Record, frozen=True):
    """The decision to end a job early. The first one stands."""

    state: FinalState
    error: str | None = None
    code: str | None = None  # The code and the line are for an input that was refused.
    line: int | None = None
    at: float | None = None


def put(store: Store, job_id: str, flag: str) -> None:
    store.create(keys.job_flags(job_id) + flag, [])


def remove(store: Store, job_id: str, flag: str) -> None:
    store.delete(keys.job_flags(job_id) + flag)


def request_stop(store: Store, job_id: str, reason: StopReason) -> None:
    records.write(store, keys.job_flags(job_id) + STOP_REASON, reason)


def read_stop_reason(store: Store, job_id: str) -> StopReason | None:
    return records.read(store, keys.job_flags(job_id) + STOP_REASON, StopReason)


def of_job(store: Store, job_id: str) -> set[str]:
    return {key.rpartition("/")[2] for key in store.list(keys.job_flags(job_id))}


def of_all_jobs(store: Store) -> dict[str, set[str]]:
    """Return the flags by job id."""
    flags = defaultdict(set)
    for key in store.list(keys.ACTIVE):
        job_id, _, flag = key.removeprefix(keys.ACTIVE).partition("/")
        flags[job_id].add(flag)
    return flags


def takes_results(flags: set[str]) -> bool:
    """Return whether results may still be stored. A paused job takes those that had finished."""
    return OPEN in flags and STOP_REASON not in flags


def may_run(flags: set[str]) -> bool:
    return takes_results(flags) and PAUSED not in flags
