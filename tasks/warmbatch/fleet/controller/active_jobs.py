"""The controller's copy of the jobs that are not over. What never changes is read once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord, StoreError, Unreachable
from warmbatch.fleet.events import log_warning
from warmbatch.jobs import flags
from warmbatch.jobs.create.pending_input import PendingInput
from warmbatch.jobs.progress.timeline import Point
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin, find_job
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused


@dataclass
class ActiveJob:
    id: str
    flags: set[str] = field(default_factory=set)
    job: JobRecord | None = None
    manifest: Manifest | None = None
    pin: ModelPin | None = None
    pending_input: PendingInput | None = None  # A job from the API has this until it has a manifest.
    timeline_began: float = 0.0  # This is when this controller first saw the job running.
    last_point: Point | None = None
    was_touched: bool = True  # A worker may have begun the job since its pin was last read.
    unattended_since: float | None = None  # Since then it has had no manifest, and no submitter at work.
    is_set_aside: bool = False  # The store would not give its records, so it is skipped until the next refresh.
    was_reported: bool = False  # That has been logged.

    @property
    def may_have_new_pin(self) -> bool:
        """A retry has its root's pin from the start, but learns its context length only from its own first worker."""
        return self.was_touched and not (self.pin and self.pin.context)


class ActiveJobs:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.all: list[ActiveJob] = []

    def refresh(self) -> set[str]:
        """List the jobs again, and return the ids of those that have gone."""
        known = {active.id: active for active in self.all}
        listed = flags.of_all_jobs(self._store)
        self.all = [known.get(job_id) or ActiveJob(job_id) for job_id in listed]
        for active in self.all:
            active.flags = listed[active.id]
            active.is_set_aside = False
        incomplete = [active for active in self.all if not active.manifest or active.may_have_new_pin]
        for _ in in_parallel(self._read, incomplete):
            pass
        return known.keys() - listed.keys()

    @contextmanager
    def containing_errors(self, active: ActiveJob) -> Iterator[None]:
        """Fail or skip a job whose records cannot be read, so that it does not hold up the others."""
        try:
            yield
        except Unreachable:
            raise
        except (StoreError, Refused) as error:
            if isinstance(error, CorruptRecord) and active.job:
                flags.request_stop(self._store, active.id, flags.StopReason("failed", str(error)))
                active.flags.add(flags.STOP_REASON)
                return
            if not active.was_reported:
                log_warning("job_left_alone", f"Leaving a job alone: {error}", job=active.id)
            active.is_set_aside = True
            active.was_reported = True

    def _read(self, active: ActiveJob) -> None:
        with self.containing_errors(active):
            active.job = active.job or find_job(self._store, active.id)
            if active.job:
                active.manifest = active.manifest or records.read(self._store, keys.manifest(active.id), Manifest)
                if active.job.input_file and not active.manifest:
                    active.pending_input = records.read(self._store, keys.pending_input(active.id), PendingInput)
                else:
                    active.pending_input = None
                active.pin = read_pin(self._store, active.job)
            active.was_touched = False
