"""The records of a job, and how they are read and written."""

import re
import secrets
from typing import Literal, TypeVar

import msgspec

from warmbatch.errors import UnknownJob
from warmbatch.formats.table.prompt_spec import Question
from warmbatch.jobs.counters import Totals
from warmbatch.storage import checksums, keys
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import Damaged, Refused
from warmbatch_worker.record import Record
from warmbatch_worker.worker import Profile

FORMAT = 5  # Of everything stored for a job.
ID = "[0-9a-f]{19}"  # What `new_job_id` makes, also for files and runs.

Stored = TypeVar("Stored", bound=msgspec.Struct)
RetryKind = Literal["failed", "length"]
FinalState = Literal["completed", "failed", "expired", "cancelled"]


class Limits(Record, frozen=True):
    """The settings that a retry may change."""

    max_tokens: int | None = None
    max_model_len: int | None = None


class Terms(Record, frozen=True):
    """What a submitter asks of the fleet."""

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


class Job(Record, frozen=True):
    format: int
    id: str
    created_at: float
    input_name: str
    model: str
    model_version: str  # Empty for a submitted job, whose first worker decides.
    seed: int
    shard_rows: int
    limits: Limits
    # A retry holds some rows of its last ancestor again, under the same shard numbers.
    retry: RetryKind | None = None
    ancestors: list[str] = msgspec.field(default_factory=list)
    terms: Terms = Terms()
    input_digest: str = ""  # It covers the question and the number of rows taken.
    question: Question | None = None  # Then the input is a table.
    # What the Batch API says of it.
    endpoint: str = ""
    input_file: str = ""
    window: str = ""
    output_seconds: int = 0  # With any, its output and error files are made as it ends, and kept so long.

    @property
    def root_id(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def expires_at(self) -> float | None:
        return self.terms.deadline and self.created_at + self.terms.deadline


class Manifest(Record, frozen=True):
    shard_rows: list[int]  # A shard of no rows is not stored.
    seconds: float = 0.0  # That cutting took.
    kept: Totals = msgspec.field(default_factory=Totals)  # The results that a retry leaves as they are.
    reused: Totals = msgspec.field(default_factory=Totals)  # Those that came from another job, as first chunks.
    at: float | None = None
    notes: list[str] = msgspec.field(default_factory=list)  # What was noted while the input was read.

    @property
    def rows(self) -> int:
        return sum(self.shard_rows)


class Pin(Record, frozen=True):
    """What a job's first worker was, and all later ones must be. Retries share their root's."""

    model_version: str
    dtype: str
    engine: str
    template_time: float
    variant: str = ""
    dimensions: int | None = None  # These two decide a table's columns.
    has_reasoning: bool = False
    adapters: dict[str, str] = msgspec.field(default_factory=dict)  # The version of each.
    base_version: str = ""  # Of the model that a worker started with, if it follows published weights.
    settings: str | None = None  # The flags that change answers. Pins of format 4 and older do not say.
    context: int | None = None  # Not shared with retries: `pinning.read_pin` gives the job's own.

    def weights(self, adapter: str = "") -> str:
        """How a result names them."""
        own = f"adapter {self.adapters[adapter][:8]}" if adapter in self.adapters else ""
        return ", ".join(filter(None, (self.model_version, self.variant, own)))


class Start(Record, frozen=True):
    """When the fleet took up a job, and with what."""

    at: float
    profile: Profile


class End(Record, frozen=True):
    state: FinalState
    ended_at: float
    chunk_counts: list[int]  # Empty if the job ended before it had a manifest.
    error: str | None = None
    code: str | None = None  # These three are the verdict's.
    line: int | None = None
    decided_at: float | None = None


def new_job_id(now: float) -> str:
    """Ids sort newest first."""
    return f"{2**44 - int(now * 1000):011x}{secrets.token_hex(4)}"


def encode(record: msgspec.Struct) -> bytes:
    """As one line."""
    return msgspec.json.encode(record) + b"\n"


def decode(kind: type[Stored], data: bytes, key: str) -> Stored:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise checksums.damaged(key) from error


def decode_checked(kind: type[Stored], data: bytes, key: str) -> Stored:
    """Decode what `write` stored under this key."""
    checksums.check_field(key, data)
    return decode(kind, data, key)


def write(store: Store, key: str, record: msgspec.Struct) -> bool:
    """Store the record with a checksum, unless the key exists. Return whether this call stored it."""
    return store.create(key, [checksums.with_field(key, encode(record))])


def write_bytes(store: Store, key: str, content: bytes) -> bool:
    """Store binary content with a checksum, unless the key exists. Return whether this call stored it."""
    return store.create(key, [checksums.with_trailer(key, content)])


def read_bytes(store: Store, key: str) -> bytes | None:
    return None if (data := fetch(store, key)) is None else checksums.without_trailer(key, data)


def require_bytes(store: Store, key: str) -> bytes:
    if (content := read_bytes(store, key)) is None:
        raise missing(key)
    return content


def exists(store: Store, key: str) -> bool:
    return fetch(store, key) is not None


def read(store: Store, key: str, kind: type[Stored]) -> Stored | None:
    return None if (data := fetch(store, key)) is None else decode_checked(kind, data, key)


def require(store: Store, key: str, kind: type[Stored]) -> Stored:
    if (record := read(store, key, kind)) is None:
        raise missing(key)
    return record


def missing(key: str) -> Damaged:
    return Damaged(f"The stored record {key} is missing; restore it, or start afresh in another --store.")


def establish(store: Store, key: str, record: Stored) -> Stored:
    """Store the record unless another got there first, and return the one that stands."""
    return record if write(store, key, record) else require(store, key, type(record))


class _Versioned(Record, frozen=True):
    format: int


def check_job_id(job_id: str) -> None:
    """Ids become parts of keys."""
    if not (isinstance(job_id, str) and re.fullmatch(ID, job_id)):
        raise UnknownJob(f"{job_id!r} is not a job id; `warmbatch jobs` lists them.")


def write_job(store: Store, job: Job) -> None:
    if job.ancestors:
        store.create(keys.retries(job.ancestors[-1]) + job.id, [])
    store.create(keys.team_jobs(job.terms.team) + job.id, [])
    write(store, keys.job(job.id), job)


def find_job(store: Store, job_id: str) -> Job | None:
    key = keys.job(job_id)
    if (data := fetch(store, key)) is None:
        return None
    if (version := decode(_Versioned, data, key).format) > FORMAT:
        raise Refused(f"Job {job_id} has format {version} and this warmbatch reads up to {FORMAT}; upgrade it.")
    return decode_checked(Job, data, key)


def read_job(store: Store, job_id: str) -> Job:
    if job := find_job(store, job_id):
        return job
    if exists(store, keys.tombstone(job_id)):
        raise UnknownJob(f"Job {job_id} has been deleted.")
    raise UnknownJob(f"There is no job {job_id} in {store}; check the id and --store.")
