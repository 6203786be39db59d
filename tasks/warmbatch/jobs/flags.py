"""Small keys that say what is wanted of a submitted job. One listing shows those of all jobs that are not over."""

from collections import defaultdict

from warmbatch.jobs.records import FinalState
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record

OPEN = "open"  # From before the job's first record until after its last.
PAUSED = "paused"
VERDICT = "verdict"


class StopReason(Record, frozen=True):
    """The decision to end a job early. The first one stands."""

    state: FinalState
    error: str | None = None
    code: str | None = None  # These two are for an input that was refused.
    line: int | None = None
    at: float | None = None


def put(store: Store, job_id: str, mark: str) -> None:
    store.create(keys.marks(job_id) + mark, [])


def remove(store: Store, job_id: str, mark: str) -> None:
    store.delete(keys.marks(job_id) + mark)


def request_stop(store: Store, job_id: str, verdict: StopReason) -> None:
    records.write(store, keys.marks(job_id) + VERDICT, verdict)


def read_stop_reason(store: Store, job_id: str) -> StopReason | None:
    return records.read(store, keys.marks(job_id) + VERDICT, StopReason)


def of_job(store: Store, job_id: str) -> set[str]:
    return {key.rpartition("/")[2] for key in store.list(keys.marks(job_id))}


def of_all_jobs(store: Store) -> dict[str, set[str]]:
    marks = defaultdict(set)
    for key in store.list(keys.ACTIVE):
        job_id, _, mark = key.removeprefix(keys.ACTIVE).partition("/")
        marks[job_id].add(mark)
    return marks


def takes_results(marks: set[str]) -> bool:
    return OPEN in marks and VERDICT not in marks


def may_run(marks: set[str]) -> bool:
    return takes_results(marks) and PAUSED not in marks
