"""The records that describe a job in the store."""

import re
from typing import Literal

import msgspec

from warmbatch.errors import UnknownJob
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.counters import Counters
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import WorkerProfile
from warmbatch_worker.record import Record

FORMAT = 5  # The version of everything that is stored for a job.

RetryKind = Literal["failed", "length"]
FinalState = Literal["completed", "failed", "expired", "cancelled"]


class TokenLimits(Record, frozen=True):
    """The limits of a job, which a retry may change."""

    max_tokens: int | None = None
    max_model_len: int | None = None


class StoredOptions(Record, frozen=True):
    """The options that a job keeps, because they are needed after it was created. Each has the name of its option."""

    priority: int = 0
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    deadline: float | None = None  # Seconds from the job's creation.
    retention: float | None = None  # Seconds from its end.
    output: str | None = None
    max_failed: float | None = None
    revision: str | None = None
    dtype: str | None = None
    token_budget: int | None = None
    formula_guard: bool = True
    team: str = keys.DEFAULT_TEAM
    adapters: list[str] = msgspec.field(default_factory=list)  # Those that its rows may choose.
    allowed_media_domains: list[str] = msgspec.field(default_factory=list)  # A retry may fetch from them.


class JobRecord(Record, frozen=True):
    """A job as it was created. It never changes."""

    format: int
    id: str
    created_at: float
    input_name: str
    model: str
    model_version: str  # Empty for a submitted job, whose first worker decides.
    seed: int
    shard_rows: int
    limits: TokenLimits
    # A retry holds some rows of its last ancestor again, under the same shard numbers.
    retry: RetryKind | None = None
    ancestors: list[str] = msgspec.field(default_factory=list)
    options: StoredOptions = msgspec.field(default=StoredOptions(), name="terms")
    input_digest: str = ""  # It covers the prompt spec and the number of rows taken.
    prompt_spec: PromptSpec | None = msgspec.field(default=None, name="question")  # Set if the input is a table.
    # The Batch API reports these.
    endpoint: str = ""
    input_file: str = ""
    window: str = ""
    output_seconds: int = 0  # If set, its output and error files are made as it ends, and kept so long.

    @property
    def root_id(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def parent_id(self) -> str | None:
        """The id of the job that this one retries."""
        return self.ancestors[-1] if self.ancestors else None

    @property
    def rank(self) -> tuple[int, float, str]:
        """A key that sorts higher priorities first, and then older jobs."""
        return -self.options.priority, self.created_at, self.id

    @property
    def expires_at(self) -> float | None:
        return self.options.deadline and self.created_at + self.options.deadline


class Manifest(Record, frozen=True):
    """The sizes of a job's shards. It is written after them, and nothing runs before it exists."""

    shard_rows: list[int]  # A shard of no rows is not stored.
    seconds: float = 0.0  # How long sharding took.
    kept: Counters = msgspec.field(default_factory=Counters)  # The results that a retry leaves as they are.
    reused: Counters = msgspec.field(default_factory=Counters)  # Those that came from another job, as first chunks.
    at: float | None = None
    notes: list[str] = msgspec.field(default_factory=list)  # What was noted while the input was read.

    @property
    def rows(self) -> int:
        """The number of rows that this job runs."""
        return sum(self.shard_rows)

    @property
    def total_rows(self) -> int:
        """The number of rows in its output, which for a retry includes those that it keeps."""
        return self.rows + self.kept.rows


class ModelPin(Record, frozen=True):
    """The fingerprint of a job's first worker, which all later ones must match. Retries share their root's."""

    model_version: str
    dtype: str
    engine: str
    template_time: float
    variant: str = ""
    dimensions: int | None = None  # These three decide a table's columns.
    labels: tuple[str, ...] = ()
    has_reasoning: bool = False
    adapters: dict[str, str] = msgspec.field(default_factory=dict)  # The version of each.
    base_version: str = ""  # Of the model that a worker started with, if it follows published weights.
    settings: str | None = None  # The flags that change answers. Pins of format 4 and older do not say.
    context: int | None = None  # Not shared with retries: `pinning.read_pin` gives the job's own.

    def began_with(self, model_version: str) -> bool:
        """Return whether the job's first worker was started with that version of the model."""
        return model_version in (self.model_version, self.base_version or None)

    def weights(self, adapter: str = "") -> str:
        """Return the name of the weights, as a result gives it."""
        own = f"adapter {self.adapters[adapter][:8]}" if adapter in self.adapters else ""
        return ", ".join(filter(None, (self.model_version, self.variant, own)))


class JobStart(Record, frozen=True):
    """When the fleet took up a job, and with which worker."""

    at: float
    profile: WorkerProfile


class JobEnd(Record, frozen=True):
    """How a job ended, and which chunks count as its results. A chunk that is written later is ignored."""

    state: FinalState
    ended_at: float
    chunk_counts: list[int]  # Empty if the job ended before it had a manifest.
    error: str | None = None
    code: str | None = None  # These three come from the stop reason.
    line: int | None = None
    decided_at: float | None = None


def check_job_id(job_id: str) -> None:
    """Refuse what is not an id, because ids become parts of keys."""
    if not (isinstance(job_id, str) and re.fullmatch(records.ID, job_id)):
        raise UnknownJob(f"{job_id!r} is not a job id; `warmbatch jobs` lists them.")


def write_job(store: Store, job: JobRecord) -> None:
    if job.parent_id:
        store.create(keys.retries(job.parent_id) + job.id, [])
    store.create(keys.team_jobs(job.options.team) + job.id, [])
    records.write(store, keys.job(job.id), job)


def find_job(store: Store, job_id: str) -> JobRecord | None:
    key = keys.job(job_id)
    if (data := fetch(store, key)) is None:
        return None
    records.check_format(data, key, name=f"Job {job_id}", newest=FORMAT)
    return records.decode_checked(JobRecord, data, key)


def read_job(store: Store, job_id: str) -> JobRecord:
    if job := find_job(store, job_id):
        return job
    if records.exists(store, keys.tombstone(job_id)):
        raise UnknownJob(f"Job {job_id} has been deleted.")
    raise UnknownJob(f"There is no job {job_id} in {store}; check the id and {option_name('store')}.")
