"""How far one shard has got: the counters of its stored rows, and the workers that stored them."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from warmbatch.concurrency import in_parallel
from warmbatch.jobs.chunks import ChunkLog, WorkerIdentity, read_results
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import Manifest
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.result import RunningRows


@dataclass(frozen=True)
class WorkerRows:
    """The rows that one worker stored."""

    worker: str
    device: str
    model_version: str
    rows: int


class ShardReport(Record, frozen=True):
    """A shard's counters. A finished shard's report is stored, so that nobody has to read its chunks for them."""

    finished: bool
    chunks: int
    summary: ResultSummary  # Only a stored report has the causes of the failures.
    workers: list[WorkerRows]
    seconds: float = 0.0  # The time that the last worker spent on the shard.
    running: RunningRows = RunningRows()  # Only a report in Redis has any.


def rows_by_worker(counts: Counter[WorkerIdentity]) -> list[WorkerRows]:
    """List how many rows each worker stored, the largest number first."""
    return [
        WorkerRows(worker=identity.worker, device=identity.device, model_version=identity.model_version, rows=rows)
        for identity, rows in counts.most_common()
    ]


def report_so_far(log: ChunkLog, finished: bool = False) -> ShardReport:
    return ShardReport(
        finished=finished,
        chunks=log.length,
        summary=ResultSummary(log.counters, worker_seconds=log.worker_seconds),
        workers=rows_by_worker(log.rows_by_writer),
    )


def file_report(store: Store, job_id: str, shard: int, log: ChunkLog, seconds: float) -> ShardReport:
    """Store the report of a finished shard. If another worker stored one first, return that one."""
    summary = ResultSummary(log.counters)
    if log.counters.failed:
        summary = ResultSummary()
        results = read_results(store, job_id, shard, log.length)
        for row in read_shard(store, job_id, shard):
            summary.count(row, results[row.index])
    summary.worker_seconds = log.worker_seconds
    report = ShardReport(
        finished=True,
        chunks=log.length,
        summary=summary,
        workers=rows_by_worker(log.rows_by_writer),
        seconds=round(seconds, 3),
    )
    return records.create_if_absent(store, keys.report(job_id, shard), report)


def read_report(store: Store, job_id: str, shard: int, rows: int, chunks: int = sys.maxsize) -> ShardReport:
    """Return the report of a shard that has `rows` rows in all, counting at most its first `chunks` chunks."""
    report = records.read(store, keys.report(job_id, shard), ShardReport) if chunks else None
    if report and report.chunks <= chunks:
        return report
    log = ChunkLog(store, job_id, shard, max_length=chunks)
    return report_so_far(log, finished=len(log.rows) >= rows)


def begun_shards(store: Store, job_id: str, manifest: Manifest) -> Iterator[tuple[int, ShardReport]]:
    """Yield the number and the report of each shard that has a chunk."""
    shards = map(int, store.folders(keys.chunks(job_id)))
    return in_parallel(lambda shard: (shard, read_report(store, job_id, shard, manifest.shard_rows[shard])), shards)
