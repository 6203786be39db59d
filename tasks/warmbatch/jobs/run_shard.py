"""Runs one shard on a warm worker. It is safe to run a shard again, or twice at once."""

from collections.abc import Iterator

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.jobs import records
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.records import Job, Limits, Pin
from warmbatch.jobs.sharding import read_shard
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Request
from warmbatch_worker.result import Result
from warmbatch_worker.worker import Feed, Profile

CHUNK_SECONDS = 2.0  # The most finished work that a crash can cost.
MOST_OPEN_SHARDS = 256  # Reached only by tiny shards, or when each shard has one very long answer left.


def pin_job(store: Store, job: Job, profile: Profile) -> Pin:
    """Tie the job to the first worker's model, and refuse a worker that would answer differently."""
    own = Pin(profile.version, profile.dtype, profile.engine, job.created_at, profile.variant)
    pin = records.establish(store, keys.pin(job.root_id), own)
    for name in ("model_version", "dtype", "engine", "variant"):
        if getattr(pin, name) != getattr(own, name):
            raise Refused(
                f"Job {job.id} began with the {name} {getattr(pin, name) or 'none'} and this machine chose "
                f"{getattr(own, name) or 'none'}; "
                "finish it on a machine like the first, or start afresh in another --store."
            )
    return pin


def rows_left(store: Store, job: Job, shard: int, log: ChunkLog) -> list[Row]:
    return [row for row in read_shard(store, job.id, shard) if row.index not in log.rows]


def answer(rows: list[Row], job: Job, pin: Pin, feed: Feed) -> Iterator[dict[int, Result]]:
    """A chunk's worth of results at a time, which may be none, until all have come or the worker stops."""
    yield {row.index: row.failure for row in rows if row.failure}
    feed.submit(((row.index, _limited(row.request, job.limits)) for row in rows if row.request), pin.template_time)
    del rows  # One long answer should not keep a whole shard in memory.
    while not feed.done:
        last_round = feed.stopped
        yield feed.collect(CHUNK_SECONDS)
        if feed.error:
            raise feed.error
        if last_round:
            return


def _limited(request: Request, limits: Limits) -> Request:
    if limits.max_tokens is None:
        return request
    least = min(request.stopping.min_tokens, limits.max_tokens)
    stopping = replace(request.stopping, max_tokens=limits.max_tokens, min_tokens=least, shrink_to_fit=True)
    return replace(request, stopping=stopping)
