"""The controller's copy of the jobs that are not over. What never changes is read once."""

from dataclasses import dataclass, field

from warmbatch.fleet.events import trouble
from warmbatch.jobs import marks, records
from warmbatch.jobs.records import Job, Manifest, Pin
from warmbatch.parallel import in_parallel
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Damaged, Refused


@dataclass
class ActiveJob:
    id: str
    marks: set[str] = field(default_factory=set)
    job: Job | None = None
    manifest: Manifest | None = None
    pin: Pin | None = None
    was_touched: bool = True  # By a worker, since the pin was last looked for.
    unattended_since: float | None = None  # While it has no manifest, and no submitter is seen at work.
    problem: str | None = None  # Why this controller leaves it alone.


class ActiveJobs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.all: list[ActiveJob] = []

    def refresh(self) -> None:
        known, listed = {active.id: active for active in self.all}, marks.of_all_jobs(self._store)
        self.all = [known.get(job_id) or ActiveJob(job_id) for job_id in listed]
        for active in self.all:
            active.marks = listed[active.id]
        incomplete = [a for a in self.all if a.problem or not a.manifest or (a.was_touched and not a.pin)]
        for _ in in_parallel(self._read, incomplete):
            pass

    def _read(self, active: ActiveJob) -> None:
        try:
            active.job = active.job or records.find_job(self._store, active.id)
            if active.job:
                active.manifest = active.manifest or records.read(self._store, keys.manifest(active.id), Manifest)
                active.pin = records.read(self._store, keys.pin(active.job.root_id), Pin)
            active.was_touched, active.problem = False, None
        except (Damaged, Refused) as error:
            if not active.problem:
                trouble("job_left_alone", f"Leaving a job alone: {error}", job=active.id)
            active.problem = str(error)
