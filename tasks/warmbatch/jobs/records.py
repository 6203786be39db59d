"""The records of a job, and how they are read and written."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from warmbatch.store import keys
from warmbatch.store.base import Store, StoreError
from warmbatch_worker.errors import Refused

FORMAT = 1  # Of everything stored under a job.

Record = TypeVar("Record")
RetryKind = Literal["failed", "length"]


@dataclass(frozen=True)
class Limits:
    """The settings that a retry may change."""

    max_tokens: int | None = None
    max_model_len: int | None = None


@dataclass(frozen=True)
class Job:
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
    ancestors: list[str] = field(default_factory=list)

    @property
    def root_id(self) -> str:
        return self.ancestors[0] if self.ancestors else self.id


@dataclass(frozen=True)
class Manifest:
    shard_rows: list[int]  # A shard of no rows is not stored.

    @property
    def rows(self) -> int:
        return sum(self.shard_rows)


@dataclass(frozen=True)
class Pin:
    """What a job's first worker was, and all later ones must be. Retries share their root's."""

    model_version: str
    dtype: str
    engine: str
    template_time: float


@dataclass(frozen=True)
class End:
    state: Literal["completed"]
    ended_at: float
    chunk_counts: list[int]


def new_job_id() -> str:
    """Ids sort newest first."""
    return f"{2**44 - time.time_ns() // 10**6:011x}{secrets.token_hex(4)}"


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(record: Any) -> bytes:
    """One line. Defaults are left out, so they are part of the format."""
    return _adapter(type(record)).dump_json(record, exclude_defaults=True) + b"\n"


def decode(kind: type[Record], data: bytes, key: str) -> Record:
    try:
        record: Record = _adapter(kind).validate_json(data)
    except ValidationError as error:
        raise StoreError(
            f"The stored record {key} is damaged; restore it, or start afresh in another --store."
        ) from error
    return record


def read(store: Store, key: str, kind: type[Record]) -> Record | None:
    if (stream := store.get(key)) is None:
        return None
    with stream:
        return decode(kind, stream.read(), key)


def require(store: Store, key: str, kind: type[Record]) -> Record:
    if (record := read(store, key, kind)) is None:
        raise missing(key)
    return record


def missing(key: str) -> StoreError:
    return StoreError(f"The stored record {key} is missing; restore it, or start afresh in another --store.")


def establish(store: Store, key: str, record: Record) -> Record:
    """Store the record unless another got there first, and return the one that stands."""
    return record if store.create(key, [encode(record)]) else require(store, key, type(record))


@dataclass(frozen=True)
class _Versioned:
    format: int


def read_job(store: Store, job_id: str) -> Job:
    if (version := require(store, keys.job(job_id), _Versioned).format) > FORMAT:
        raise Refused(f"Job {job_id} has format {version} and this warmbatch reads up to {FORMAT}; upgrade it.")
    return require(store, keys.job(job_id), Job)
