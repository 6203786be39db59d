"""A job's progress in a few hundred bytes, so that neither `status` nor a controller pass grows with the job."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from warmbatch.jobs.progress.reports import ShardReport, begun_shards
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import Manifest
from warmbatch.storage.store.base import Store


@dataclass
class Tally:
    unfinished: int  # A bit for each shard.
    finished: ResultSummary = field(default_factory=ResultSummary)
    news: dict[int, ShardReport] = field(default_factory=dict)  # From shards that are not counted in yet.

    @classmethod
    def from_store(cls, store: Store, job_id: str, manifest: Manifest) -> "Tally":
        tally = cls(int("".join("1" if rows else "0" for rows in reversed(manifest.shard_rows)), 2))
        for shard, report in begun_shards(store, job_id, manifest):
            if report.finished:
                tally._count(shard, report)
            else:
                tally.news[shard] = report
        return tally

    def fold(self) -> list[int]:
        """Count in the news of finished shards. Returns the shards whose news is used up."""
        used = [shard for shard, report in self.news.items() if report.finished or not self.unfinished >> shard & 1]
        for shard in used:
            self._count(shard, self.news.pop(shard))
        return used

    def summary(self) -> ResultSummary:
        """Of every stored row. Fold first."""
        whole = ResultSummary()
        for part in (self.finished, *(report.summary for report in self.news.values())):
            whole.merge(part)
        return whole

    def unfinished_shards(self) -> Iterator[int]:
        left = self.unfinished
        while left:
            lowest = left & -left
            yield lowest.bit_length() - 1
            left ^= lowest

    def _count(self, shard: int, report: ShardReport) -> None:
        if self.unfinished >> shard & 1:
            self.unfinished ^= 1 << shard
            self.finished.merge(report.summary)
