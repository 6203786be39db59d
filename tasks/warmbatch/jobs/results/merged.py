"""Pairs each row of a job with its latest result, which may be from the job or from one that it retried."""

from collections.abc import Iterator
from typing import NamedTuple

from warmbatch.concurrency import in_parallel
from warmbatch.formats.openai.writer import NEVER_RUN
from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import read_results
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.records import FinalState, JobEnd, JobRecord, Manifest, ModelPin, read_job
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.result import Failure, RequestResult

_SHARDS_AHEAD = 4


class MergedRow(NamedTuple):
    row: Row
    result: RequestResult
    job: JobRecord  # The job that made the result.


def _never_run(state: FinalState) -> Failure:
    ended = "was cancelled" if state == "cancelled" else state
    return Failure(NEVER_RUN + state, f"The job {ended} before this row had an answer; retry the job to run it.")


class RetryChain:
    """A job and those that it retries, oldest first.

    The chunks that count are those that each job had when it ended, or all so far if it is still running.
    """

    def __init__(self, store: Store, job: JobRecord, placeholder: Failure | None = None) -> None:
        """`placeholder` is for a job that has stopped without ending. It stands for each row without a result."""
        self._store = store
        self._end = records.read(store, keys.end(job.id), JobEnd)
        self.jobs = [*(read_job(store, ancestor) for ancestor in job.ancestors), job]
        ends = [records.require(store, keys.end(ancestor), JobEnd) for ancestor in job.ancestors]
        # If any job ended early, the last such end explains the rows that have no result.
        states = [end.state for end in [*ends, self._end] if end and end.state != "completed"]
        self.placeholder = placeholder or (_never_run(states[-1]) if states else None)
        self._is_over = bool(self._end or placeholder)
        self.chunk_counts = [end.chunk_counts for end in ends]
        if self._end:
            self.chunk_counts.append(self._end.chunk_counts)
        elif manifest := records.read(store, keys.manifest(job.id), Manifest):
            self.chunk_counts.append(JobProgress.from_store(store, job.id, manifest).chunk_counts)
        else:
            raise Refused(f"Job {job.id} has no rows yet: its input is still being checked.")
        if not self.chunk_counts[-1]:
            raise Refused(f"Job {job.id} has no rows: it ended before its input was stored. `status` says why.")
        self.pin = records.read(store, keys.pin(job.root_id), ModelPin)  # Last, since it is written before any chunk.

    @property
    def begun_shards(self) -> list[int]:
        return [shard for shard, counts in enumerate(zip(*self.chunk_counts, strict=True)) if any(counts)]

    def rows(self) -> Iterator[MergedRow]:
        """Yield the same rows as `by_shard`, one at a time."""
        for rows in self.by_shard():
            yield from rows

    def by_shard(self) -> Iterator[list[MergedRow]]:
        """Yield each shard's rows: all of them if the job is over, and else the finished ones."""
        if self._is_over:
            return in_parallel(self._all_rows, range(len(self.chunk_counts[-1])), _SHARDS_AHEAD)
        return in_parallel(self.finished, self.begun_shards, _SHARDS_AHEAD)

    def finished(self, shard: int) -> list[MergedRow]:
        """Return the shard's rows that have a result."""
        latest = self._latest_results(shard)
        return [MergedRow(row, *latest[row.index]) for row in self._stored_rows(shard) if row.index in latest]

    def _all_rows(self, shard: int) -> list[MergedRow]:
        latest = self._latest_results(shard)
        rows = self._stored_rows(shard)
        if self.placeholder:
            latest = {row.index: (self.placeholder, self.jobs[-1]) for row in rows} | latest
        if len(rows) != len(latest):
            raise records.missing(keys.shard(self.jobs[0].id, shard))
        return [MergedRow(row, *latest[row.index]) for row in rows]

    def _stored_rows(self, shard: int) -> list[Row]:
        return read_shard(self._store, self.jobs[0].id, shard)

    def _latest_results(self, shard: int) -> dict[int, tuple[RequestResult, JobRecord]]:
        return {
            row: (result, job)
            for job, counts in zip(self.jobs, self.chunk_counts, strict=True)
            for row, result in read_results(self._store, job.id, shard, counts[shard]).items()
        }
