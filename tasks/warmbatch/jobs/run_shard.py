"""Runs one shard on a warm worker. It is safe to run a shard again, or twice at once."""

from collections.abc import Callable

from msgspec.structs import replace

from warmbatch.jobs import records
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.records import Job, Limits, Pin
from warmbatch.jobs.sharding import read_shard
from warmbatch.jobs.totals import Totals
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Request
from warmbatch_worker.worker import Feed, Profile

CHUNK_SECONDS = 2.0  # The most finished work that a crash can cost.


def pin_job(store: Store, job: Job, profile: Profile) -> Pin:
    """Tie the job to the first worker's model, and refuse a worker that would answer differently."""
    own = Pin(profile.version, profile.dtype, profile.engine, template_time=job.created_at)
    pin = records.establish(store, keys.pin(job.root_id), own)
    for name in ("model_version", "dtype", "engine"):
        if getattr(pin, name) != getattr(own, name):
            raise Refused(
                f"Job {job.id} began with the {name} {getattr(pin, name)} and this machine chose {getattr(own, name)}; "
                "finish it on a machine like the first, or start afresh in another --store."
            )
    return pin


def run_shard(store: Store, job: Job, pin: Pin, shard: int, feed: Feed, on_stored: Callable[[Totals], None]) -> None:
    """Returns when every row is stored or the worker stops, having stored all that finished."""
    log = ChunkLog(store, job.id, shard)
    rows = [row for row in read_shard(store, job.id, shard) if row.index not in log.rows]
    on_stored(log.append({row.index: row.failure for row in rows if row.failure}))
    feed.submit(((row.index, _limited(row.request, job.limits)) for row in rows if row.request), pin.template_time)
    del rows  # One long answer should not keep a whole shard in memory.
    while not feed.done:
        last_round = feed.stopped
        on_stored(log.append(feed.collect(CHUNK_SECONDS)))
        if last_round:
            return


def _limited(request: Request, limits: Limits) -> Request:
    if limits.max_tokens is None:
        return request
    least = min(request.stopping.min_tokens, limits.max_tokens)
    stopping = replace(request.stopping, max_tokens=limits.max_tokens, min_tokens=least, shrink_to_fit=True)
    return replace(request, stopping=stopping)
