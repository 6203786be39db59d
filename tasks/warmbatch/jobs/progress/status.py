"""A job's state beside its statistics: what `status --json` prints."""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.reports import WorkerRows
from warmbatch.jobs.progress.statistics import Effort, Statistics, statistics
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import JobRecord, JobStart, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

State = Literal["validating", "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"]


class Shards(Struct, frozen=True):
    total: int = 0
    finished: int = 0
    running: int = 0


class Status(Statistics, frozen=True):
    """The defaults describe a job whose statistics `run` stored."""

    state: State = "completed"
    error: str | None = None
    paused: bool = False
    waiting_for: str | None = None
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

    @property
    def is_final(self) -> bool:
        return self.state in ("completed", "failed", "expired", "cancelled")


def describe(
    store: Store, job: JobRecord, manifest: Manifest, whole: ResultSummary, own: Counters, now: float, **standing: Any
) -> Status:
    """`own` leaves out what a retry kept. `standing` has the fields of `Status` that change."""
    effort = Effort(own - manifest.reused, manifest.kept.rows + manifest.reused.rows, manifest.seconds)
    if start := records.read(store, keys.start(job.id), JobStart):
        effort.profile, effort.run_seconds = start.profile, max(0.0, now - start.at)
    figures = statistics(job, manifest.rows + manifest.kept.rows, whole, effort, manifest.notes)
    return _with_terms(Status(**asdict(figures), validated_at=manifest.at, **standing), job)


def final_status(store: Store, job: JobRecord) -> Status | None:
    status = records.read(store, keys.statistics(job.id), Status)
    return status and _with_terms(status, job)


def _with_terms(status: Status, job: JobRecord) -> Status:
    return replace(
        status,
        created_at=job.created_at,
        expires_at=job.expires_at,
        priority=job.terms.priority,
        labels=job.terms.labels,
        team=job.terms.team,
        output=job.terms.output,
        max_failed=job.terms.max_failed,
        retry_of=job.ancestors[-1] if job.ancestors else None,
    )
