"""A job's statistics, with the keys that docs/reference/jobs/output.md describes."""

from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.summary import FailureCause, ResultSummary
from warmbatch.jobs.records import JobRecord
from warmbatch_worker.worker import Memory, WorkerProfile


class Model(Struct, frozen=True):
    name: str
    version: str | None


class Generator(Struct, frozen=True, omit_defaults=True):
    device: str
    dtype: str
    engine: str
    variant: str = ""
    agreement: float | None = None
    graphs: int | None = None
    compile_seconds: float | None = None
    padded_share: float | None = None

    @classmethod
    def of(cls, profile: WorkerProfile, padded_share: float | None) -> "Generator":
        compiling = None if profile.graphs is None else profile.startup["warm_up"]
        return cls(
            profile.device,
            profile.dtype,
            profile.engine,
            profile.variant,
            profile.agreement,
            profile.graphs,
            compiling,
            padded_share and round(padded_share, 4),
        )


class Rows(Struct, frozen=True, omit_defaults=True):
    total: int
    succeeded: int
    failed: int
    cut_off: int
    reused: int
    truncated: int = 0


class Tokens(Struct, frozen=True, omit_defaults=True):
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
    def of(cls, totals: Counters) -> "Speculation | None":
        drafted, accepted = totals.drafted, totals.accepted
        return cls(drafted, accepted, round(accepted / drafted, 4)) if drafted else None


class TableSettings(Struct, frozen=True):
    """As the rows had them, given or by default. Embeddings and scores have neither."""

    max_tokens: int | None
    temperature: float | None

    @classmethod
    def of(cls, job: JobRecord) -> "TableSettings | None":
        if job.question is None:
            return None
        return cls(job.limits.max_tokens or job.question.body.get("max_tokens"), job.question.body.get("temperature"))


class Figures(Struct, frozen=True):
    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class Statistics(Figures, frozen=True):
    job: str
    model: Model
    worker: Generator | None
    rows: Rows
    tokens: Tokens
    seconds: Seconds
    startup: dict[str, float]
    per_second: Rates
    memory: MemoryUse | None
    failures: list[FailureCause]
    table: TableSettings | None = None
    speculation: Speculation | None = None
    notes: list[str] = msgspec.field(default_factory=list)


class Sweep(Figures, frozen=True):
    checkpoints: list[Statistics]


@dataclass
class Effort:
    """What one command, or the fleet, did for a job. Without rows left to run, there is no worker."""

    totals: Counters = field(default_factory=Counters)
    reused_rows: int = 0
    prepare_seconds: float = 0.0
    run_seconds: float = 0.0
    profile: WorkerProfile | None = None
    memory: Memory | None = None
    padded_share: float | None = None


def statistics(job: JobRecord, rows: int, summary: ResultSummary, effort: Effort, notes: list[str]) -> Statistics:
    whole, own, profile, memory = summary.totals, effort.totals, effort.profile, effort.memory
    phases = profile.startup if profile else {}
    amounts = own.rows, own.tokens, own.completion_tokens
    return Statistics(
        job=job.id,
        model=Model(job.model, profile.version if profile else job.model_version or None),
        worker=Generator.of(profile, effort.padded_share) if profile else None,
        rows=Rows(rows, whole.succeeded, whole.failed, whole.cut_off, effort.reused_rows, whole.truncated),
        tokens=Tokens(whole.prompt_tokens, whole.prompt_computed, whole.completion_tokens, whole.reasoning_tokens),
        seconds=Seconds(
            prepare=round(effort.prepare_seconds, 3),
            startup=round(sum(phases.values()), 3),
            run=round(effort.run_seconds, 3),
            first_token=round(whole.first_token_seconds / whole.succeeded, 4) if whole.succeeded else None,
        ),
        startup=phases,
        per_second=Rates(*(round(amount / effort.run_seconds, 2) if effort.run_seconds else 0.0 for amount in amounts)),
        memory=MemoryUse(memory.in_use, memory.peak, memory.total) if memory else None,
        failures=sorted(summary.causes, key=lambda cause: (-cause.rows, cause.line or 0)),
        table=TableSettings.of(job),
        speculation=Speculation.of(whole),
        notes=notes,
    )
