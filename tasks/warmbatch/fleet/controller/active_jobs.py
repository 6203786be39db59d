"""The controller's copy of the jobs that are not over. A pass costs about the same however many there are.

Whoever changes a job says so in Redis, and only that job is read again. The whole listing, which is the truth, is read
more rarely the longer it is.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord, StoreError, Unreachable
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.redis.state_cache import CachedJob
from warmbatch.jobs import flags
from warmbatch.jobs.create.pending_input import PendingInput
from warmbatch.jobs.progress.timeline import Point
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin, find_job
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused

READ_AT_ONCE = 256  # A pass reads at most so many jobs from the store, so that it ends within the leader's lease.

_JOBS_PER_LISTING_INTERVAL = 250
_IN_ROTATION = 32  # A pass looks at so many of the jobs on which nothing seems to happen.


@dataclass(eq=False)
class ActiveJob:
    id: str
    flags: set[str] = field(default_factory=set)
    job: JobRecord | None = None
    manifest: Manifest | None = None
    pin: ModelPin | None = None
    pending_input: PendingInput | None = None  # A job from the API has this until it has a manifest.
    cached: CachedJob = field(default_factory=CachedJob)  # What Redis had when the job was last looked at.
    may_run: bool = False  # What was decided then.
    counted_rows: int | None = None  # What this controller last told Redis that the job has in its team's queue.
    timeline_began: float = 0.0  # This is when this controller first saw the job running.
    last_point: Point | None = None
    was_touched: bool = True  # A worker may have begun the job since its pin was last read.
    unattended_since: float | None = None  # Since then it has had no manifest, and no submitter at work.
    is_set_aside: bool = False  # The store would not give its records, so it is skipped until it is read again.
    was_reported: bool = False  # That has been logged.

    @property
    def may_have_new_pin(self) -> bool:
        """A retry has its root's pin from the start, but learns its context length only from its own first worker."""
        return self.was_touched and not (self.pin and self.pin.context)

    @property
    def is_at_rest(self) -> bool:
        """Whether it only waits: for its turn, for its input to be read, or to be resumed."""
        progress = self.cached.progress
        is_waiting = self.pending_input or (progress and not progress.is_complete and self.cached.give_up_at is None)
        return bool(is_waiting and flags.takes_results(self.flags) and not self.cached.holders)

    @property
    def rows_left(self) -> int | None:
        """Its rows in its team's queue, or None until its input is read."""
        progress = self.cached.progress
        if not flags.takes_results(self.flags):
            return 0
        return max(0, self.manifest.rows - progress.counters.rows) if self.manifest and progress else None


class ActiveJobs:
    def __init__(self, store: Store, listing_seconds: float) -> None:
        self.by_id: dict[str, ActiveJob] = {}
        self._store = store
        self._listing_seconds = listing_seconds
        self._list_at = 0.0
        self._unread: dict[str, None] = {}  # These are sets that keep their order.
        self._watched: dict[str, None] = {}
        self._rotation: deque[str] = deque()

    @property
    def is_listing_due(self) -> bool:
        return time.monotonic() >= self._list_at

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def files_in_use(self) -> set[str]:
        return {file.id for each in self.by_id.values() if each.pending_input for file in each.pending_input.files}

    def distrust(self) -> None:
        """Look at every job again, since Redis may have lost what it was told."""
        self._list_at = 0.0
        for active in self.by_id.values():
            active.counted_rows = None
            active.unattended_since = None  # Its submitter may have been unable to renew its lease.
            self._unread[active.id] = None

    def list_all(self) -> list[ActiveJob]:
        """Return the jobs that have gone."""
        listed = flags.of_all_jobs(self._store)
        self._list_at = time.monotonic() + self._listing_seconds * max(1, len(listed) / _JOBS_PER_LISTING_INTERVAL)
        for job_id, job_flags in listed.items():
            known = self.by_id.get(job_id)
            is_whole = known and (known.manifest or known.pending_input) and not known.is_set_aside
            if not (known and is_whole and known.flags == job_flags):
                self._note(job_id, job_flags)
        return [self.by_id.pop(job_id) for job_id in self.by_id.keys() - listed.keys()]

    def list_some(self, job_ids: list[str]) -> list[ActiveJob]:
        """Read the flags of jobs that have changed. Return those that have gone."""
        gone = []
        listed = in_parallel(lambda job_id: flags.of_job(self._store, job_id), job_ids)
        for job_id, job_flags in zip(job_ids, listed, strict=True):
            if job_flags:
                self._note(job_id, job_flags)
            elif active := self.by_id.pop(job_id, None):
                gone.append(active)
        self._unread = dict.fromkeys(job_ids) | self._unread  # They go first.
        return gone

    def read_new_pins(self) -> None:
        self._unread |= {job_id: None for job_id in self._watched if self._may_have_new_pin(job_id)}

    def watch(self, job_ids: Iterable[str]) -> None:
        """Have the next pass look at these jobs."""
        self._watched |= dict.fromkeys(job_ids)

    def for_pass(self) -> list[ActiveJob]:
        """Read the records that are due, and return the jobs to look at now."""
        unread = list(islice(self._unread, READ_AT_ONCE))
        for _ in in_parallel(self._read, [self.by_id[job_id] for job_id in unread if job_id in self.by_id]):
            pass
        for job_id in unread:
            del self._unread[job_id]
        if not self._rotation:
            self._rotation.extend(self.by_id)
        in_turn = [self._rotation.popleft() for _ in range(min(_IN_ROTATION, len(self._rotation)))]
        job_ids = dict.fromkeys([*unread, *self._watched, *in_turn])
        self._watched = {}
        return [self.by_id[job_id] for job_id in job_ids if job_id in self.by_id and job_id not in self._unread]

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

    def _note(self, job_id: str, job_flags: set[str]) -> None:
        self.by_id.setdefault(job_id, ActiveJob(job_id)).flags = job_flags
        self._unread[job_id] = None

    def _may_have_new_pin(self, job_id: str) -> bool:
        return job_id in self.by_id and self.by_id[job_id].may_have_new_pin

    def _read(self, active: ActiveJob) -> None:
        """What never changes is read once."""
        active.is_set_aside = False
        if active.manifest and not active.may_have_new_pin:
            return
        with self.containing_errors(active):
            active.job = active.job or find_job(self._store, active.id)
            if active.job:
                active.manifest = active.manifest or records.read(self._store, keys.manifest(active.id), Manifest)
                if active.manifest:
                    active.pending_input = None
                elif active.job.input_file and not active.pending_input:
                    active.pending_input = records.read(self._store, keys.pending_input(active.id), PendingInput)
                active.pin = read_pin(self._store, active.job)
            active.was_touched = False
