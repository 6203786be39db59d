"""A retry is a child job that holds some of its parent's rows again."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from warmbatch.formats.images.sources import AllowedImages
from warmbatch.formats.row import Row
from warmbatch.jobs.constraints import SharedConstraints
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.images import ImageReader
from warmbatch.jobs.records import FORMAT, JobRecord, Manifest, RetryKind, TokenLimits, read_job
from warmbatch.jobs.results.merged import MergedRow, RetryChain
from warmbatch.jobs.shards import write_shards
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.result import Failure, RequestResult, Success


def retry_limits(store: Store, parent: JobRecord, changed: TokenLimits) -> TokenLimits:
    """Return a retry's limits. Unless they are changed, it has the first job's token limit and its parent's context."""
    return TokenLimits(
        max_tokens=changed.max_tokens or read_job(store, parent.root_id).limits.max_tokens,
        max_model_len=changed.max_model_len or parent.limits.max_model_len,
    )


def new_retry(store: Store, parent: JobRecord, kind: RetryKind, limits: TokenLimits, now: float) -> JobRecord:
    """Return the record of a retry of a job that has ended. It is not stored yet."""
    if kind == "length":
        _check_larger(store, parent, limits.max_tokens or 0)
    return replace(
        parent,
        format=FORMAT,
        id=records.new_id(now),
        created_at=now,
        limits=limits,
        retry=kind,
        ancestors=[*parent.ancestors, parent.id],
    )


def shard_retry(store: Store, job: JobRecord) -> Manifest:
    """Store the rows that the retry runs again, each in the shard that it had before."""
    began = time.perf_counter()
    kept = Counters()

    def redone(shard: list[MergedRow]) -> Iterator[Row]:
        for row, result, _ in shard:
            if _is_redone(job, result):
                yield row
            else:
                kept.count(result)

    shards = RetryChain(store, read_job(store, job.ancestors[-1])).by_shard()
    images = ImageReader(AllowedImages(domains=job.options.allowed_media_domains), (store, job))
    constraints = SharedConstraints(store, job.id)
    lines = ([records.encode(constraints.taken_out_of(row)) for row in images.rows(redone(shard))] for shard in shards)
    sizes = write_shards(store, job, lines)
    manifest = Manifest(
        shard_rows=sizes,
        seconds=time.perf_counter() - began,
        kept=kept,
        at=max(time.time(), job.created_at),
        notes=records.require(store, keys.manifest(job.root_id), Manifest).notes,
    )
    return records.create_if_absent(store, keys.manifest(job.id), manifest)


def _is_redone(job: JobRecord, result: RequestResult) -> bool:
    if isinstance(result, Failure):
        return job.retry == "failed"
    return job.retry == "length" and result.cut_off_at is not None and result.cut_off_at < (job.limits.max_tokens or 0)


def _check_larger(store: Store, parent: JobRecord, max_tokens: int) -> None:
    results = (row.result for shard in RetryChain(store, parent).by_shard() for row in shard)
    shortest = min((r.cut_off_at for r in results if isinstance(r, Success) and r.cut_off_at), default=0)
    if shortest >= max_tokens:
        raise Refused(
            f"Rows were cut off at {shortest} tokens or more; retrying them needs a larger {option_name('max_tokens')}."
        )
