"""A part of a shard, so that several copies of a model can work on one shard at once."""

from dataclasses import dataclass

from warmbatch.formats.row import Row
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.shards import read_shard
from warmbatch.storage.store.base import Store


@dataclass(frozen=True, kw_only=True)
class ShardPart:
    """Neighbouring rows, counted among those that had no result when the shard was divided."""

    shard: int
    chunks: int  # The length of the shard's log at that time.
    start: int
    stop: int
    division: str  # A token that all the parts have in common.

    def read_rows(self, store: Store, job_id: str) -> list[Row]:
        finished = ChunkLog(store, job_id, self.shard, max_length=self.chunks).rows
        left = [row for row in read_shard(store, job_id, self.shard) if row.index not in finished]
        return left[self.start : self.stop]
