"""A team's files: what it uploaded through the API, and its batches' results. Content is kept in small pieces."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal

import xxhash

from warmbatch.storage import keys, records
from warmbatch.storage.expiry_queue import FILE_EXPIRIES
from warmbatch.storage.files.local import LocalFile, explain
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.errors import CorruptRecord, WarmbatchError
from warmbatch_worker.record import Record

PIECE_BYTES = 8 * 2**20
KEPT_SECONDS = 30 * 86400
_WHOLE = "whole"  # The name of a file's only part.
RESULT_KINDS = ("output", "error")  # A job's files have the ids JOB-output and JOB-error.


class FilePart(Record, frozen=True):
    """What one request brought."""

    name: str
    pieces: int
    bytes: int
    digest: str
    least_rows: int  # Its lines that end as a JSON object does.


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
    """Call `expire_at` first, so that a writer that dies leaves nothing for ever."""

    def __init__(self, store: Store, team: str, file_id: str, name: str = _WHOLE) -> None:
        self._store, self._folder, self._name = store, keys.content(team, file_id), name
        self._buffer, self._digest = bytearray(), xxhash.xxh3_128()
        self._pieces = self._rows = self.bytes = 0

    def add(self, data: bytes) -> bool:
        """Returns whether it is time to `flush`."""
        self._buffer += data
        self.bytes += len(data)
        return len(self._buffer) >= PIECE_BYTES

    def flush(self) -> None:
        piece, self._buffer = bytes(self._buffer), bytearray()
        self._store.create(keys.piece(self._folder, self._name, self._pieces), [piece])
        self._digest.update(piece)
        self._rows += piece.count(b"}\n") + piece.count(b"}\r\n")
        self._pieces += 1

    def finish(self) -> FilePart:
        self._rows += self._name == _WHOLE and self._buffer.endswith(b"}")
        if self._buffer:
            self.flush()
        return FilePart(self._name, self._pieces, self.bytes, self._digest.hexdigest(), self._rows)


def read_pieces(store: Store, file: TeamFile) -> Iterator[bytes]:
    """Each part is checked against its digest before its last piece is given, so no reader gets all of a wrong one."""
    for part in file.parts:
        digest = xxhash.xxh3_128()
        for number in range(part.pieces):
            piece = fetch(store, keys.piece(keys.content(file.team, file.id), part.name, number))
            digest.update(piece or b"")
            if piece is None or (number == part.pieces - 1 and digest.hexdigest() != part.digest):
                raise CorruptRecord(f"The file {file.name} was deleted, or is damaged; upload it again.")
            yield piece


class LocalCopy(LocalFile):
    """A team's file, or its first pieces, as an input."""

    def __init__(self, name: str, pieces: Iterable[bytes]) -> None:
        super().__init__(Path(name))
        self._pieces = pieces

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:  # type: ignore[override]
        with tempfile.TemporaryFile() as copy:
            try:
                copy.writelines(self._pieces)
                copy.flush()
            except OSError as error:
                raise WarmbatchError(f"The server cannot copy {self}: {explain(error, 'TMPDIR')}.") from error
            yield copy


def publish(store: Store, file: TeamFile) -> TeamFile:
    expire_at(store, file.expires_at, file.team, file.id)
    return records.create_if_absent(store, keys.team_files(file.team) + file.id, file)


def find_file(store: Store, team: str, file_id: str, now: float) -> TeamFile | None:
    file = records.read(store, keys.team_files(team) + file_id, TeamFile)
    return file if file and now < file.expires_at else None


def withdraw(store: Store, team: str, file_id: str, now: float) -> None:
    """The controller removes the content, once no job is still reading it."""
    expire_at(store, now + 600, team, file_id)  # In case the last step fails. One that comes too soon does nothing.
    store.delete(keys.team_files(team) + file_id)
    expire_at(store, now, team, file_id)


def remove(store: Store, team: str, file_id: str) -> None:
    store.delete(keys.team_files(team) + file_id)
    store.delete_all(keys.content(team, file_id))


def expire_at(store: Store, time: float, team: str, file_id: str) -> None:
    FILE_EXPIRIES.add(store, time, f"{team}.{file_id}")


def due_expiries(store: Store, now: float) -> Iterator[tuple[str, str, str]]:
    """Each key whose time has come, its team and its file's id."""
    for key, name in FILE_EXPIRIES.due(store, now):
        team, file_id = name.split(".")
        yield key, team, file_id


def carry_out_expiry(store: Store, key: str, team: str, file_id: str, now: float) -> None:
    if not find_file(store, team, file_id, now):
        remove(store, team, file_id)
    store.delete(key)
