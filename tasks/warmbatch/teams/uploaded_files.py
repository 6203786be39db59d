"""A team's files: what it uploaded through the API, and its batches' results. Content is stored in small blobs."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import msgspec
import xxhash

from warmbatch.errors import CorruptRecord
from warmbatch.storage import keys, records
from warmbatch.storage.expiry_queue import FILE_EXPIRIES
from warmbatch.storage.files.local import LocalFile, explain
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.record import Record

BLOB_BYTES = 8 * 2**20
KEPT_SECONDS = 30 * 86400
_WHOLE = "whole"  # The name of a file's only part.
RESULT_KINDS = ("output", "error")  # A job's files have the ids JOB-output and JOB-error.


class FilePart(Record, frozen=True):
    """The content that one request brought: a whole file, or one part of an upload."""

    name: str
    blob_count: int = msgspec.field(name="pieces")
    bytes: int
    digest: str
    least_rows: int  # This counts its lines that end as a JSON object does.


class TeamFile(Record, frozen=True):
    format: int
    team: str
    id: str
    name: str
    purpose: Literal["batch", "batch_output"]
    created_at: float
    expires_at: float
    parts: list[FilePart]

    @property
    def bytes(self) -> int:
        return sum(part.bytes for part in self.parts)


class PartWriter:
    """Writes one part of a file as blobs. Call `expire_at` first, so that what a dead writer leaves is removed."""

    def __init__(
        self,
        store: Store,
        team: str,
        file_id: str,
        name: str = _WHOLE,
        *,
        before_blob: Callable[[int], None] = lambda size: None,
    ) -> None:
        """`before_blob` is given the size of each blob, and may raise to refuse it."""
        self._before_blob = before_blob
        self._store = store
        self._folder = keys.file_content(team, file_id)
        self._name = name
        self._buffer = bytearray()
        self._digest = xxhash.xxh3_128()
        self._blob_count = 0
        self._rows = 0
        self.bytes = 0

    def add(self, data: bytes) -> bool:
        """Buffer the data, and return whether it is time to `flush`."""
        self._buffer += data
        self.bytes += len(data)
        return len(self._buffer) >= BLOB_BYTES

    def flush(self) -> None:
        blob = bytes(self._buffer)
        self._buffer = bytearray()
        self._before_blob(len(blob))
        self._store.create(keys.file_chunk(self._folder, self._name, self._blob_count), [blob])
        self._digest.update(blob)
        self._rows += blob.count(b"}\n") + blob.count(b"}\r\n")
        self._blob_count += 1

    def finish(self) -> FilePart:
        if self._name == _WHOLE and self._buffer.endswith(b"}"):
            self._rows += 1  # The file's last line has no line break.
        if self._buffer:
            self.flush()
        return FilePart(
            name=self._name,
            blob_count=self._blob_count,
            bytes=self.bytes,
            digest=self._digest.hexdigest(),
            least_rows=self._rows,
        )


def read_blobs(store: Store, file: TeamFile) -> Iterator[bytes]:
    """Yield the file's content.

    Each part is checked against its digest before its last blob is yielded, so no reader gets all of a damaged part.
    """
    for part in file.parts:
        digest = xxhash.xxh3_128()
        for number in range(part.blob_count):
            blob = fetch(store, keys.file_chunk(keys.file_content(file.team, file.id), part.name, number))
            digest.update(blob or b"")
            if blob is None or (number == part.blob_count - 1 and digest.hexdigest() != part.digest):
                raise CorruptRecord(f"The file {file.name} was deleted, or is damaged; upload it again.")
            yield blob


class LocalCopy(LocalFile):
    """A team's file, or its first blobs, as an input. Opening it copies it to a temporary file."""

    def __init__(self, name: str, blobs: Iterable[bytes]) -> None:
        super().__init__(Path(name))
        self._blobs = blobs

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:  # type: ignore[override]
        with tempfile.TemporaryFile() as copy:
            try:
                copy.writelines(self._blobs)
                copy.flush()
            except OSError as error:
                raise WarmbatchError(f"The server cannot copy {self}: {explain(error, 'TMPDIR')}.") from error
            yield copy


def publish(store: Store, file: TeamFile) -> TeamFile:
    """Make a file whose content is stored visible to its team."""
    expire_at(store, file.expires_at, file.team, file.id)
    return records.create_if_absent(store, keys.team_files(file.team) + file.id, file)


def find_file(store: Store, team: str, file_id: str, now: float) -> TeamFile | None:
    file = records.read(store, keys.team_files(team) + file_id, TeamFile)
    return file if file and now < file.expires_at else None


def withdraw(store: Store, team: str, file_id: str, now: float) -> None:
    """Hide the file from its team. The controller removes the content once no job is reading it."""
    # This is in case the last step fails. An expiry that comes while the file is still visible does nothing.
    expire_at(store, now + 600, team, file_id)
    store.delete(keys.team_files(team) + file_id)
    expire_at(store, now, team, file_id)


def remove(store: Store, team: str, file_id: str) -> None:
    store.delete(keys.team_files(team) + file_id)
    store.delete_all(keys.file_content(team, file_id))


def expire_at(store: Store, time: float, team: str, file_id: str) -> None:
    FILE_EXPIRIES.add(store, time, f"{team}.{file_id}")


def due_expiries(store: Store, now: float) -> Iterator[tuple[str, str, str]]:
    """Yield the key, the team and the file's id of each expiry whose time has come."""
    for key, name in FILE_EXPIRIES.due(store, now):
        team, file_id = name.split(".")
        yield key, team, file_id


def carry_out_expiry(store: Store, key: str, team: str, file_id: str, now: float) -> None:
    if not find_file(store, team, file_id, now):
        remove(store, team, file_id)
    store.delete(key)
