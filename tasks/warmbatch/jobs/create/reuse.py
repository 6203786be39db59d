"""Gives a new job the vectors that an earlier one made for the same texts."""

from functools import cache
from itertools import chain

import xxhash
from msgspec.structs import replace

from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.records import JobRecord, ModelPin, check_job_id, read_job
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.runner.pinning import pin_context, read_context
from warmbatch.jobs.shards import read_shard
from warmbatch.notes import note
from warmbatch.storage import keys, records
from warmbatch.storage.sorter import disk_index
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.request import Request
from warmbatch_worker.result import RequestResult, Success


def reusable_pin(store: Store, earlier_id: str, team: str, **wanted: str | None) -> ModelPin:
    """`wanted` has the new job's model, and its version, revision and dtype if they are known."""
    check_job_id(earlier_id)
    earlier = read_job(store, earlier_id)
    if earlier.terms.team != team:
        raise Refused(
            f"Job {earlier_id} belongs to another team than {team}; give {option_name('reuse')} one of its own jobs."
        )
    pin = records.read(store, keys.pin(earlier.root_id), ModelPin)
    if not pin or pin.engine != "encoder":
        raise Refused(f"Job {earlier_id} has made no embeddings; give {option_name('reuse')} a job that has.")
    had = {"model": earlier.model, "version": pin.model_version, "dtype": pin.dtype}
    had["revision"] = (
        pin.model_version if wanted.get("revision") == pin.model_version else earlier.terms.revision or "main"
    )
    for name, value in wanted.items():
        if value not in (None, had[name]):
            raise Refused(
                f"Job {earlier_id} had the {name} {had[name]} and this one has {value}, so their vectors would not be "
                f"comparable; leave out {option_name('reuse')}."
            )
    return pin


def reuse_results(store: Store, job: JobRecord, earlier_id: str, shards: int) -> Counters:
    """The job takes over the pin too, so that only workers of the same model add to them."""
    records.create_if_absent(store, keys.pin(job.id), reusable_pin(store, earlier_id, job.terms.team))
    totals = Counters()
    earlier = read_job(store, earlier_id)
    context_of = cache(lambda job_id: read_context(store, job_id))
    with disk_index() as known:
        for row, result, maker in chain.from_iterable(RetryChain(store, earlier).by_shard()):
            is_cut_alike = maker.limits.max_model_len == job.limits.max_model_len
            is_cut_alike &= context_of(maker.id) == context_of(earlier_id)
            if row.request and isinstance(result, Success) and (is_cut_alike or not result.truncated):
                known.add(_key(row.request, result.truncated), records.encode(replace(result, prompt_computed=0)))
        for shard in range(shards):
            asked = ((row.index, row.request) for row in read_shard(store, job.id, shard) if row.request)
            found = {at: known.get(_key(request, False)) or known.get(_key(request, True)) for at, request in asked}
            results: dict[int, RequestResult] = {
                at: records.decode(Success, data, "") for at, data in found.items() if data
            }
            if any(isinstance(result, Success) and result.truncated for result in results.values()):
                pin_context(store, job, context_of(earlier_id))  # Its other long texts must be cut at the same length.
            (chunks := ChunkLog(store, job.id, shard)).append(results)
            totals += chunks.totals
    if not totals.rows:
        note(
            f"Job {earlier_id} has none of these texts with the same {option_name('dimensions')} and prompt, so none "
            "is reused."
        )
    return totals


def _key(request: Request, was_cut: bool) -> bytes:
    if not was_cut and request.encoding.truncate_prompt_tokens == -1:  # The leave to cut it made no difference.
        request = replace(request, encoding=replace(request.encoding, truncate_prompt_tokens=None))
    wishes = request.embedding and replace(request.embedding, as_base64=False)
    return xxhash.xxh3_128_digest(records.encode(replace(request, seed=0, embedding=wishes)))
