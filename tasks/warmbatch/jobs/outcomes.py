"""Each row of an ended job beside its latest result, which may be from the job or from one that it retried."""

from collections.abc import Iterator
from typing import NamedTuple

from warmbatch.formats.row import Row
from warmbatch.jobs import records
from warmbatch.jobs.chunks import read_results
from warmbatch.jobs.records import End, Job
from warmbatch.jobs.sharding import read_shard
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.result import Result


class Outcome(NamedTuple):
    row: Row
    result: Result
    job: Job


def outcomes_by_shard(store: Store, job: Job) -> Iterator[list[Outcome]]:
    lineage = [*(records.read_job(store, ancestor) for ancestor in job.ancestors), job]
    ends = [records.require(store, keys.end(member.id), End) for member in lineage]
    for shard in range(len(ends[0].chunk_counts)):
        latest: dict[int, tuple[Result, Job]] = {}
        for member, end in zip(lineage, ends, strict=True):
            results = read_results(store, member.id, shard, end.chunk_counts[shard])
            latest.update((row, (result, member)) for row, result in results.items())
        rows = read_shard(store, job.root_id, shard)
        if len(rows) != len(latest):
            raise records.missing(keys.shard(job.root_id, shard))
        yield [Outcome(row, *latest[row.index]) for row in rows]
