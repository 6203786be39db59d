"""Reads and writes the records in a store, each with a checksum."""

import secrets
from typing import TypeVar

import msgspec

from warmbatch.errors import CorruptRecord
from warmbatch.storage import checksums
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name

ID = "[0-9a-f]{19}"  # It matches what `new_id` makes.

Stored = TypeVar("Stored", bound=msgspec.Struct)


class _Versioned(msgspec.Struct):
    format: int


def new_id(now: float) -> str:
    """Return an id for a job, a file or a run. Ids sort newest first."""
    return f"{2**44 - int(now * 1000):011x}{secrets.token_hex(4)}"


def time_of(id: str) -> float:
    """Return the time for which `new_id` made the id."""
    return (2**44 - int(id[:11], 16)) / 1000


def encode(record: msgspec.Struct) -> bytes:
    """Return the record as one line of JSON."""
    return msgspec.json.encode(record) + b"\n"


def encode_indented(document: object) -> bytes:
    """Return JSON that people will read too, such as a job's statistics."""
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def decode(kind: type[Stored], data: bytes, key: str) -> Stored:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise checksums.corrupt_record(key) from error


def decode_checked(kind: type[Stored], data: bytes, key: str) -> Stored:
    """Decode what `write` stored under this key."""
    checksums.check_field(key, data)
    return decode(kind, data, key)


def check_format(data: bytes, key: str, *, name: str, newest: int) -> None:
    """Refuse a record that a later release wrote. Call it first, since such a record may not decode."""
    version = decode(_Versioned, data, key).format
    if version > newest:
        raise Refused(f"{name} has format {version} and this warmbatch reads up to {newest}; upgrade it.")


def write(store: Store, key: str, record: msgspec.Struct) -> bool:
    """Store the record with a checksum, unless the key exists. Return whether this call stored it."""
    return store.create(key, [checksums.with_field(key, encode(record))])


def write_bytes(store: Store, key: str, content: bytes) -> bool:
    """Store binary content with a checksum, unless the key exists. Return whether this call stored it."""
    return store.create(key, [checksums.with_trailer(key, content)])


def read_bytes(store: Store, key: str) -> bytes | None:
    data = fetch(store, key)
    return None if data is None else checksums.without_trailer(key, data)


def require_bytes(store: Store, key: str) -> bytes:
    if (content := read_bytes(store, key)) is None:
        raise missing(key)
    return content


def exists(store: Store, key: str) -> bool:
    return fetch(store, key) is not None


def read(store: Store, key: str, kind: type[Stored]) -> Stored | None:
    data = fetch(store, key)
    return None if data is None else decode_checked(kind, data, key)


def require(store: Store, key: str, kind: type[Stored]) -> Stored:
    if (record := read(store, key, kind)) is None:
        raise missing(key)
    return record


def missing(key: str) -> CorruptRecord:
    return CorruptRecord(
        f"The stored record {key} is missing; restore it, or start afresh in another {option_name('store')}."
    )


def create_if_absent(store: Store, key: str, record: Stored) -> Stored:
    """Store the record unless another got there first, and return the one that stands."""
    return record if write(store, key, record) else require(store, key, type(record))
