"""What each shard has come to, and who did the work."""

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


@dataclass(frozen=True)
class WorkerRows:
    """The rows that one worker stored."""

    worker: str
    device: str
    model_version: str
    rows: int


class ShardReport(Record, frozen=True):
    """Stored once the shard is finished, so that nobody has to read its chunks for their sums."""

    finished: bool
    chunks: int
    summary: ResultSummary  # Has its causes only when stored.
    workers: list[WorkerRows]
    seconds: float = 0.0  # That the last worker spent on it.


def shares(rows_by_maker: Counter[WorkerIdentity]) -> list[WorkerRows]:
    """Largest first."""
    return [WorkerRows(by.worker, by.device, by.model_version, rows) for by, rows in rows_by_maker.most_common()]


def report_so_far(log: ChunkLog, finished: bool = False) -> ShardReport:
    return ShardReport(finished, log.length, ResultSummary(log.totals), shares(log.makers))


def file_report(store: Store, job_id: str, shard: int, log: ChunkLog, seconds: float) -> ShardReport:
    summary = ResultSummary(log.totals)
    if log.totals.failed:
        summary, results = ResultSummary(), read_results(store, job_id, shard, log.length)
        for row in read_shard(store, job_id, shard):
            summary.count(row, results[row.index])
    report = ShardReport(True, log.length, summary, shares(log.makers), round(seconds, 3))
    return records.create_if_absent(store, keys.report(job_id, shard), report)


def read_report(store: Store, job_id: str, shard: int, rows: int, chunks: int = sys.maxsize) -> ShardReport:
    """Of a shard with that many rows, counting at most that many chunks."""
    report = records.read(store, keys.report(job_id, shard), ShardReport) if chunks else None
    if report and report.chunks <= chunks:
        return report
    log = ChunkLog(store, job_id, shard, most=chunks)
    return report_so_far(log, finished=len(log.rows) >= rows)


def begun_shards(store: Store, job_id: str, manifest: Manifest) -> Iterator[tuple[int, ShardReport]]:
    shards = map(int, store.folders(keys.chunks(job_id)))
    return in_parallel(lambda shard: (shard, read_report(store, job_id, shard, manifest.shard_rows[shard])), shards)
