"""The records of a job, and how they are read and written."""

import secrets
import time
from typing import Literal, TypeVar

import msgspec

from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused, StoreError
from warmbatch_worker.record import Record

FORMAT = 1  # Of everything stored under a job.

Stored = TypeVar("Stored", bound=Record)
RetryKind = Literal["failed", "length"]


class Limits(Record, frozen=True):
    """The settings that a retry may change."""

    max_tokens: int | None = None
    max_model_len: int | None = None


class Job(Record, frozen=True):
    format: int
    id: str
    created_at: float
    input_name: str
    model: str
    model_version: str
    seed: int
    shard_rows: int
    limits: Limits
    # A retry holds some rows of its last ancestor again, under the same shard numbers.
    retry: RetryKind | None = None
    ancestors: list[str] = msgspec.field(default_factory=list)

    @property
    def root_id(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id


class Manifest(Record, frozen=True):
    shard_rows: list[int]  # A shard of no rows is not stored.

    @property
    def rows(self) -> int:
        return sum(self.shard_rows)


class Pin(Record, frozen=True):
    """What a job's first worker was, and all later ones must be. Retries share their root's."""

    model_version: str
    dtype: str
    engine: str
    template_time: float


class End(Record, frozen=True):
    state: Literal["completed"]
    ended_at: float
    chunk_counts: list[int]


def new_job_id() -> str:
    """Ids sort newest first."""
    return f"{2**44 - time.time_ns() // 10**6:011x}{secrets.token_hex(4)}"


def encode(record: Record) -> bytes:
    """As one line."""
    return msgspec.json.encode(record) + b"\n"


def decode(kind: type[Stored], data: bytes, key: str) -> Stored:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"The stored record {key} is damaged; restore it, or start afresh in another --store."
        raise StoreError(message) from error


def read(store: Store, key: str, kind: type[Stored]) -> Stored | None:
    if (stream := store.get(key)) is None:
        return None
    with stream:
        return decode(kind, stream.read(), key)


def require(store: Store, key: str, kind: type[Stored]) -> Stored:
    if (record := read(store, key, kind)) is None:
        raise missing(key)
    return record


def missing(key: str) -> StoreError:
    return StoreError(f"The stored record {key} is missing; restore it, or start afresh in another --store.")


def establish(store: Store, key: str, record: Stored) -> Stored:
    """Store the record unless another got there first, and return the one that stands."""
    return record if store.create(key, [encode(record)]) else require(store, key, type(record))


class _Versioned(Record, frozen=True):
    format: int


def read_job(store: Store, job_id: str) -> Job:
    if (version := require(store, keys.job(job_id), _Versioned).format) > FORMAT:
        raise Refused(f"Job {job_id} has format {version} and this warmbatch reads up to {FORMAT}; upgrade it.")
    return require(store, keys.job(job_id), Job)
