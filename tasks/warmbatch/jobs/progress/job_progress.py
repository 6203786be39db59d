"""How far a job has got: the sum of its shards' reports."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.reports import ShardReport, begun_shards
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import Manifest
from warmbatch.storage.store.base import Store


@dataclass
class JobProgress:
    """The counters of a job's stored rows, and which of its shards are unfinished.

    A finished shard shrinks to one bit and a share of one sum. So the copy that the fleet keeps in Redis takes a few
    hundred bytes, and neither `status` nor the controller has to read a record for each shard.
    """

    unfinished_mask: int = 0  # Bit n is set while shard n has rows left.
    finished: ResultSummary = field(default_factory=ResultSummary)  # The sum over the finished shards.
    partial: dict[int, ShardReport] = field(default_factory=dict)  # The shards that are begun and not finished.
    _chunk_counts: list[int] | None = None

    @classmethod
    def from_store(cls, store: Store, job_id: str, manifest: Manifest) -> "JobProgress":
        """Read the progress from the store, with a request or more for each shard that has begun."""
        bits = "".join("1" if rows else "0" for rows in reversed(manifest.shard_rows))
        chunk_counts = [0] * len(manifest.shard_rows)
        progress = cls(unfinished_mask=int(bits or "0", 2), _chunk_counts=chunk_counts)
        for shard, report in begun_shards(store, job_id, manifest):
            progress.add(shard, report)
            chunk_counts[shard] = report.chunks
        return progress

    def add(self, shard: int, report: ShardReport) -> None:
        """Take in a shard's latest report. A shard that is already counted as finished is not counted again."""
        if not self.unfinished_mask >> shard & 1:
            return
        if report.finished:
            self.unfinished_mask ^= 1 << shard
            self.finished.merge(report.summary)
            self.partial.pop(shard, None)
        else:
            self.partial[shard] = report

    @property
    def is_complete(self) -> bool:
        return self.unfinished_mask == 0

    @property
    def unfinished_count(self) -> int:
        return self.unfinished_mask.bit_count()

    @property
    def counters(self) -> Counters:
        return self.summary().counters

    @property
    def chunk_counts(self) -> list[int]:
        """The number of chunks in each shard, which a job's end records."""
        assert self._chunk_counts is not None, "only the store can say where a job ends, and not a copy from Redis"
        return self._chunk_counts

    def summary(self) -> ResultSummary:
        """Return the sum over every stored row, those of unfinished shards included."""
        whole = ResultSummary()
        whole.merge(self.finished)
        for report in self.partial.values():
            whole.merge(report.summary)
        return whole

    def unfinished_shards(self) -> Iterator[int]:
        """Yield the numbers of the shards that have rows left, in order."""
        left = self.unfinished_mask
        while left:
            lowest = left & -left
            yield lowest.bit_length() - 1
            left ^= lowest
