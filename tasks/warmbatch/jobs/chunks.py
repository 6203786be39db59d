"""A shard's results: a log of create-only chunks.

Chunk k is written only by someone who has read chunks 0 to k-1, and holds only rows that are in none of them. So
however many writers a shard has, no row is stored twice.
"""

import sys
from collections import Counter
from typing import Any

import msgspec

from warmbatch.jobs.counters import Counters
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.record import Record
from warmbatch_worker.result import RequestResult

_ALL = sys.maxsize
_RESULT: Any = RequestResult  # A union, which type checkers do not take for a type.


class WorkerIdentity(Record, frozen=True):
    worker: str
    device: str
    model_version: str


class _Header(Record, frozen=True):
    """A chunk's first line, which is all that resuming and progress need. A line for each row's result follows.

    The header and the results have a checksum each, so that the header can be read alone.
    """

    rows: list[int]
    counters: Counters = msgspec.field(name="totals")
    writer: WorkerIdentity | None = msgspec.field(default=None, name="maker")
    worker_seconds: float = 0.0


class ChunkLog:
    def __init__(
        self, store: Store, job_id: str, shard: int, writer: WorkerIdentity | None = None, max_length: int = _ALL
    ) -> None:
        """Read the chunks' headers. With `max_length`, read the log as it was at that length."""
        self._store = store
        self._job_id = job_id
        self._shard = shard
        self._writer = writer
        self.length = 0
        self.rows: set[int] = set()
        self.counters = Counters()
        self.worker_seconds = 0.0
        self.rows_by_writer: Counter[WorkerIdentity] = Counter()
        self._catch_up(max_length)

    def append(self, results: dict[int, RequestResult], worker_seconds: float = 0.0) -> Counters:
        """Store those results whose rows have none yet, and return their counters."""
        while results := {row: result for row, result in results.items() if row not in self.rows}:
            header = _Header(list(results), Counters(), self._writer, round(worker_seconds, 6))
            for result in results.values():
                header.counters.count(result)
            key = self._next_key()
            parts = (records.encode(header), b"".join(map(records.encode, results.values())))
            if self._store.create(key, [checksums.with_field(key, part) for part in parts]):
                self._take(header)
                return header.counters
            self._catch_up()
        return Counters()

    def _next_key(self) -> str:
        return keys.chunk(self._job_id, self._shard, self.length)

    def _catch_up(self, max_length: int = _ALL) -> None:
        while self.length < max_length and (stream := self._store.get(self._next_key())) is not None:
            with stream:
                self._take(records.decode_checked(_Header, stream.readline(), self._next_key()))

    def _take(self, header: _Header) -> None:
        self.length += 1
        self.rows.update(header.rows)
        self.counters += header.counters
        self.worker_seconds += header.worker_seconds
        if header.writer:
            self.rows_by_writer[header.writer] += len(header.rows)


def read_results(store: Store, job_id: str, shard: int, chunk_count: int) -> dict[int, RequestResult]:
    """Return the results in the shard's first chunks, by the index of their row."""
    results: dict[int, RequestResult] = {}
    for number in range(chunk_count):
        key = keys.chunk(job_id, shard, number)
        if (data := fetch(store, key)) is None:
            raise records.missing(key)
        first_line, newline, body = data.partition(b"\n")
        header = records.decode_checked(_Header, first_line + newline, key)
        lines = body.splitlines()
        checksums.check_field(key, body)
        if len(lines) != len(header.rows):
            raise checksums.corrupt_record(key)
        for row, line in zip(header.rows, lines, strict=True):
            results[row] = records.decode(_RESULT, line, key)
    return results
