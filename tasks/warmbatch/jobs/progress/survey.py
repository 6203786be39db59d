"""Ends a job that runs locally, or stops it early."""

import time

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog, read_results
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import JobEnd, JobRecord, Manifest
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.result import Failure

_WORTH_STOPPING_ROWS = 100  # With fewer rows left, a whole output is worth more than the time saved.


def end_if_complete(store: Store, job: JobRecord, manifest: Manifest) -> JobEnd | None:
    found = JobProgress.from_store(store, job.id, manifest)
    return end_job(store, job, found) if found.is_complete else None


def end_job(store: Store, job: JobRecord, found: JobProgress) -> JobEnd:
    assert found.is_complete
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
