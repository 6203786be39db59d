"""How far a job has got, read from the store alone."""

import time
from dataclasses import dataclass

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog, read_results
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.reports import begun_shards
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.result import Failure

_WORTH_STOPPING_ROWS = 100  # With fewer rows left, a whole output is worth more than the time saved.


@dataclass(frozen=True)
class Survey:
    totals: Counters
    unfinished_shards: list[int]
    chunk_counts: list[int]


def survey(store: Store, job: JobRecord, manifest: Manifest) -> Survey:
    totals, chunk_counts = Counters(), [0] * len(manifest.shard_rows)
    unfinished = {shard for shard, rows in enumerate(manifest.shard_rows) if rows}
    for shard, report in begun_shards(store, job.id, manifest):
        totals += report.summary.totals
        chunk_counts[shard] = report.chunks
        if report.finished:
            unfinished.remove(shard)
    return Survey(totals, sorted(unfinished), chunk_counts)


def end_if_complete(store: Store, job: JobRecord, manifest: Manifest) -> JobEnd | None:
    found = survey(store, job, manifest)
    return None if found.unfinished_shards else end_job(store, job, found)


def end_job(store: Store, job: JobRecord, found: Survey) -> JobEnd:
    assert not found.unfinished_shards
    return records.create_if_absent(store, keys.end(job.id), JobEnd("completed", time.time(), found.chunk_counts))


def should_stop(failed: int, rows: int, rows_left: int, max_failed: float | None) -> bool:
    return max_failed is not None and failed / rows > max_failed and rows_left > _WORTH_STOPPING_ROWS


def first_failure(store: Store, job: JobRecord, manifest: Manifest) -> tuple[Row, Failure]:
    """An example, from a job that has one."""
    for shard in range(len(manifest.shard_rows)):
        if (log := ChunkLog(store, job.id, shard)).totals.failed:
            results = read_results(store, job.id, shard, log.length)
            for row in read_shard(store, job.id, shard):
                if isinstance(result := results.get(row.index), Failure):
                    return row, result
    raise AssertionError("no row has failed")
