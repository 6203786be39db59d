"""Decides which copy runs which rows.

A job's rows are sorted so that those with a shared prefix are neighbours. So each copy's share is one stretch of the
rows that are left, whatever shards it crosses, and a copy that has run out takes the far half of the largest share.
"""

import secrets
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from warmbatch.jobs.progress.reports import begun_shards
from warmbatch.jobs.runner.isolation import ISOLATE_AFTER_ATTEMPTS, count_attempts, read_attempts
from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.local.workers.worker import Assignment
from warmbatch.storage.store.base import Store


class ShardLeft(NamedTuple):
    shard: int
    rows: int  # Those without a result.
    chunks: int = 0
    is_suspect: bool = False  # One copy must have it all, to find the row that is to blame.


def shards_left(store: Store, assignment: Assignment) -> list[ShardLeft]:
    job_id = assignment.job.id
    sizes = assignment.manifest.shard_rows
    left = {shard: ShardLeft(shard, sizes[shard]) for shard in assignment.shards}
    for shard, report in begun_shards(store, job_id, assignment.manifest):
        if shard in left:
            left[shard] = ShardLeft(shard, sizes[shard] - report.summary.counters.rows, report.chunks)
    for shard in count_attempts(store, job_id):
        if shard in left and len(read_attempts(store, job_id, shard)) >= ISOLATE_AFTER_ATTEMPTS:
            left[shard] = left[shard]._replace(is_suspect=True)
    return list(left.values())


class Shares:
    def __init__(self, shards: list[ShardLeft], copies: int, batch_rows: int) -> None:
        """`batch_rows` fill an engine. Fewer are not worth taking from another copy."""
        self._batch_rows = batch_rows
        self._division = secrets.token_hex(8)
        self._suspects = deque(each.shard for each in shards if each.is_suspect)
        self._shards = [each for each in shards if not each.is_suspect]
        # The rows that are left are numbered through all the shards.
        self._starts = [0, *accumulate(each.rows for each in self._shards)]
        rows = self._starts[-1]
        self._shares = [range(rows * copy // copies, rows * (copy + 1) // copies) for copy in range(copies)]

    def of(self, copy: int) -> Iterator[int | ShardPart]:
        """Yield the shards and parts for a copy. Ask for each only when the copy has room for it."""
        while True:
            if self._suspects:
                yield self._suspects.popleft()
            elif self._shares[copy] or self._take_over(copy):
                yield self._next_of_share(copy)
            else:
                return

    def _take_over(self, copy: int) -> bool:
        """Give the copy half of the largest share. Return False if that is too small."""
        largest = max(self._shares, key=len)
        if len(largest) <= self._batch_rows:
            return False
        half = len(largest) // 2
        self._shares[self._shares.index(largest)] = largest[:half]
        self._shares[copy] = largest[half:]
        return True

    def _next_of_share(self, copy: int) -> int | ShardPart:
        """Cut off the share's first rows. They get fewer towards the end, so that the copies finish together."""
        share = self._shares[copy]
        position = bisect_right(self._starts, share.start) - 1
        left = self._shards[position]
        start = share.start - self._starts[position]
        rows = min(len(share), left.rows - start, max(self._batch_rows, len(share) // 2))
        self._shares[copy] = share[rows:]
        if rows == left.rows:
            return left.shard
        return ShardPart(shard=left.shard, chunks=left.chunks, start=start, stop=start + rows, division=self._division)
