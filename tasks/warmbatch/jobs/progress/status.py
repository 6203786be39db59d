"""A job's state beside its statistics: what `status --json` prints."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from warmbatch.jobs.progress.incidents import Incident
from warmbatch.jobs.progress.reports import WorkerRows
from warmbatch.jobs.progress.statistics import Statistics
from warmbatch.jobs.progress.wait_reasons import WaitKind, WaitReason, describe_wait
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

State = Literal["validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"]


class Shards(Struct, frozen=True):
    total: int = 0
    finished: int = 0
    running: int = 0
    repeated: int = 0  # How often a shard had to run again.


class Status(Statistics, frozen=True):
    """A job's state and statistics. The defaults complete a stored record that has only the statistics."""

    state: State = "completed"
    error: str | None = None
    paused: bool = False
    waiting_for: str | None = None  # These are the `wait_reasons` in words.
    wait_reasons: list[WaitReason] = field(default_factory=list)
    shards: Shards = Shards()
    workers: list[WorkerRows] = field(default_factory=list)
    created_at: float = 0.0
    ended_at: float | None = None
    expires_at: float | None = None
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    output: str | None = None
    max_failed: float | None = None
    retry_of: str | None = None
    team: str = keys.DEFAULT_TEAM
    error_code: str | None = None
    error_line: int | None = None
    validated_at: float | None = None
    closing_at: float | None = None
    closed_at: float | None = None
    worker_seconds: float = 0.0  # The job's share of the time that workers computed.
    incidents: list[Incident] = field(default_factory=list)
    seconds_left: float | None = None  # An estimate, while workers are running the job.

    @property
    def is_final(self) -> bool:
        return self.state in ("completed", "failed", "expired", "cancelled")

    def waits_for(self, kind: WaitKind) -> bool:
        return any(reason.kind == kind for reason in self.wait_reasons)

    @property
    def is_blocked(self) -> bool:
        """Whether the job waits for anything other than its turn on a worker."""
        # A server of an earlier release sends `waiting_for` without `wait_reasons`.
        return self.waiting_for is not None and not self.waits_for("turn")


def unfinished_status(
    job: JobRecord,
    manifest: Manifest,
    statistics: Statistics,
    *,
    state: State,
    closing_at: float | None,
    paused: bool,
    wait_reasons: list[WaitReason],
    shards: Shards,
) -> Status:
    """Return the status of a job that has no final status yet."""
    status = Status(
        **asdict(statistics),
        state=state,
        paused=paused,
        waiting_for=describe_wait(job, wait_reasons),
        wait_reasons=wait_reasons,
        shards=shards,
        validated_at=manifest.at,
        closing_at=closing_at,
    )
    return _with_job_options(status, job)


def ended_status(
    job: JobRecord,
    manifest: Manifest,
    statistics: Statistics,
    end: JobEnd,
    *,
    shards: Shards,
    workers: list[WorkerRows],
) -> Status:
    """Return the status of a job that has ended, to be stored as its final status."""
    status = Status(
        **asdict(statistics),
        state=end.state,
        error=end.error,
        error_code=end.code,
        error_line=end.line,
        shards=shards,
        workers=workers,
        validated_at=manifest.at,
        closing_at=end.decided_at or end.ended_at,
        ended_at=end.ended_at,
    )
    return _with_job_options(status, job)


def final_status(store: Store, job: JobRecord) -> Status | None:
    """Read the job's stored final status, or return None if it has not been finalized."""
    status = records.read(store, keys.statistics(job.id), Status)
    return _with_job_options(status, job) if status else None


def _with_job_options(status: Status, job: JobRecord) -> Status:
    return replace(
        status,
        created_at=job.created_at,
        expires_at=job.expires_at,
        priority=job.options.priority,
        labels=job.options.labels,
        team=job.options.team,
        output=job.options.output,
        max_failed=job.options.max_failed,
        retry_of=job.parent_id,
    )
