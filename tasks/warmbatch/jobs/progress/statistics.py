"""A job's statistics, with the keys that docs/reference/jobs/output.md describes."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.summary import FailureCause, ResultSummary
from warmbatch.jobs.records import JobRecord, JobStart, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.profile import DeviceMemory, SelfCheck, WorkerProfile
from warmbatch_worker.result import RunningRows


class ModelStatistics(Struct, frozen=True):
    name: str
    version: str | None


class WorkerStatistics(Struct, frozen=True, omit_defaults=True):
    device: str
    dtype: str
    engine: str
    variant: str = ""
    agreement: float | None = None
    graphs: int | None = None
    compile_seconds: float | None = None
    padded_share: float | None = None
    self_check: SelfCheck | None = None
    late_compilations: int = 0
    cpu_fallbacks: dict[str, int] = msgspec.field(default_factory=dict)

    @classmethod
    def of(cls, profile: WorkerProfile, padded_share: float | None) -> "WorkerStatistics":
        return cls(
            device=profile.device,
            dtype=profile.dtype,
            engine=profile.engine,
            variant=profile.variant,
            agreement=profile.agreement,
            graphs=profile.graphs,
            compile_seconds=None if profile.graphs is None else profile.startup["warm_up"],
            padded_share=None if padded_share is None else round(padded_share, 4),
            self_check=profile.self_check,
            late_compilations=profile.device_counts.late_compilations,
            cpu_fallbacks=profile.device_counts.cpu_fallbacks,
        )


class RowCounts(Struct, frozen=True, omit_defaults=True):
    total: int
    succeeded: int
    failed: int
    cut_off: int
    reused: int
    truncated: int = 0


class TokenCounts(Struct, frozen=True, omit_defaults=True):
    prompt: int
    prompt_computed: int
    completion: int
    reasoning: int = 0


class Seconds(Struct, frozen=True):
    prepare: float
    startup: float
    run: float
    first_token: float | None


class Rates(Struct, frozen=True):
    rows: float
    tokens: float
    completion_tokens: float


class MemoryUse(Struct, frozen=True):
    in_use: int
    peak: int
    total: int


class Speculation(Struct, frozen=True):
    drafted: int
    accepted: int
    acceptance_rate: float

    @classmethod
    def of(cls, counters: Counters) -> "Speculation | None":
        if not counters.drafted:
            return None
        return cls(counters.drafted, counters.accepted, acceptance_rate=round(counters.accepted / counters.drafted, 4))


class TableSettings(Struct, frozen=True):
    """The settings that a table's rows ran with, given or by default. Embeddings and scores have neither."""

    max_tokens: int | None
    temperature: float | None

    @classmethod
    def of(cls, job: JobRecord) -> "TableSettings | None":
        if job.prompt_spec is None:
            return None
        body = job.prompt_spec.body
        return cls(max_tokens=job.limits.max_tokens or body.get("max_tokens"), temperature=body.get("temperature"))


class Statistics(Struct, frozen=True):
    job: str
    model: ModelStatistics
    worker: WorkerStatistics | None
    rows: RowCounts
    tokens: TokenCounts
    seconds: Seconds
    startup: dict[str, float]
    per_second: Rates
    memory: MemoryUse | None
    failures: list[FailureCause]
    table: TableSettings | None = None
    speculation: Speculation | None = None
    notes: list[str] = msgspec.field(default_factory=list)


class CheckpointStatistics(Struct, frozen=True):
    """The statistics of a `run` that compares several checkpoints, each of which is a job."""

    checkpoints: list[Statistics]


@dataclass
class RunMeasurements:
    """What one command, or the fleet, measured while it ran a job. If no row was left to run, there is no profile."""

    counters: Counters = field(default_factory=Counters)  # The rows that were computed in `run_seconds`.
    running: RunningRows = field(default_factory=RunningRows)
    reused_rows: int = 0
    prepare_seconds: float = 0.0
    run_seconds: float = 0.0
    profile: WorkerProfile | None = None
    memory: DeviceMemory | None = None
    padded_share: float | None = None

    def per_second(self, amount: int) -> float:
        return round(amount / self.run_seconds, 2) if self.run_seconds else 0.0


def build_statistics(
    job: JobRecord, total_rows: int, summary: ResultSummary, measured: RunMeasurements, notes: list[str]
) -> Statistics:
    """Combine the summary of all of a job's results with what was measured while some of them were computed."""
    counters = summary.counters
    profile = measured.profile
    memory = measured.memory
    running = measured.running
    phases = profile.startup if profile else {}
    return Statistics(
        job=job.id,
        model=ModelStatistics(name=job.model, version=profile.version if profile else job.model_version or None),
        worker=WorkerStatistics.of(profile, measured.padded_share) if profile else None,
        rows=RowCounts(
            total=total_rows,
            succeeded=counters.succeeded,
            failed=counters.failed,
            cut_off=counters.cut_off,
            reused=measured.reused_rows,
            truncated=counters.truncated,
        ),
        tokens=TokenCounts(
            prompt=counters.prompt_tokens,
            prompt_computed=counters.prompt_computed,
            completion=counters.completion_tokens,
            reasoning=counters.reasoning_tokens,
        ),
        seconds=Seconds(
            prepare=round(measured.prepare_seconds, 3),
            startup=round(sum(phases.values()), 3),
            run=round(measured.run_seconds, 3),
            first_token=round(counters.first_token_seconds / counters.succeeded, 4) if counters.succeeded else None,
        ),
        startup=phases,
        per_second=Rates(
            rows=measured.per_second(measured.counters.rows),
            tokens=measured.per_second(measured.counters.tokens + running.prompt_computed + running.completion_tokens),
            completion_tokens=measured.per_second(measured.counters.completion_tokens + running.completion_tokens),
        ),
        memory=MemoryUse(in_use=memory.in_use, peak=memory.peak, total=memory.total) if memory else None,
        failures=sorted(summary.causes, key=lambda cause: (-cause.rows, cause.line or 0)),
        table=TableSettings.of(job),
        speculation=Speculation.of(counters),
        notes=notes,
    )


def fleet_statistics(
    store: Store,
    job: JobRecord,
    manifest: Manifest,
    summary: ResultSummary,
    own: Counters,
    now: float,
    running: RunningRows | None = None,
) -> Statistics:
    """Return the statistics of a job that no single process measured, timed from when its first worker began.

    `summary` includes the rows that a retry kept from earlier jobs, and `own` leaves them out.
    """
    measured = RunMeasurements(
        counters=own - manifest.reused,
        running=running or RunningRows(),
        reused_rows=manifest.kept.rows + manifest.reused.rows,
        prepare_seconds=manifest.seconds,
    )
    if start := records.read(store, keys.start(job.id), JobStart):
        measured.profile = start.profile
        measured.run_seconds = max(0.0, now - start.at)
    return build_statistics(job, manifest.total_rows, summary, measured, manifest.notes)
