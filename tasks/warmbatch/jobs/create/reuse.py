"""Gives a new job the vectors, scores or labels that an earlier one made for the same texts."""

from functools import cache
from itertools import chain

import xxhash
from msgspec.structs import replace

from warmbatch.formats.row import Row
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


def reusable_pin(
    store: Store,
    earlier_id: str,
    team: str,
    *,
    model: str | None = None,
    version: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
) -> ModelPin:
    """Return the earlier job's pin, or refuse a job whose vectors differ from what the new one is known to ask for."""
    check_job_id(earlier_id)
    earlier = read_job(store, earlier_id)
    if earlier.options.team != team:
        raise Refused(
            f"Job {earlier_id} belongs to another team than {team}; give {option_name('reuse')} one of its own jobs."
        )
    pin = records.read(store, keys.pin(earlier.root_id), ModelPin)
    if not pin or pin.engine != "encoder":
        raise Refused(f"Job {earlier_id} has made no embeddings; give {option_name('reuse')} a job that has.")
    earlier_revision = revision if revision == pin.model_version else earlier.options.revision or "main"
    comparisons = {
        "model": (earlier.model, model),
        "version": (pin.model_version, version),
        "dtype": (pin.dtype, dtype),
        "revision": (earlier_revision, revision),
    }
    for name, (had, wanted) in comparisons.items():
        if wanted not in (None, had):
            raise Refused(
                f"Job {earlier_id} had the {name} {had} and this one has {wanted}, so their vectors would not be "
                f"comparable; leave out {option_name('reuse')}."
            )
    return pin


def reuse_results(store: Store, job: JobRecord, earlier_id: str, shards: int) -> Counters:
    """Store the known vectors as the job's first chunks. It takes the pin too, so only the same model adds more."""
    records.create_if_absent(store, keys.pin(job.id), reusable_pin(store, earlier_id, job.options.team))
    counters = Counters()
    earlier = read_job(store, earlier_id)
    context_of = cache(lambda job_id: read_context(store, job_id))
    with disk_index() as known:
        for row, result, source_job in chain.from_iterable(RetryChain(store, earlier).by_shard()):
            has_same_limit = source_job.limits.max_model_len == job.limits.max_model_len
            truncates_alike = has_same_limit and context_of(source_job.id) == context_of(earlier_id)
            if row.request and isinstance(result, Success) and _is_reusable(row, result, truncates_alike):
                known.add(_key(row.request, result.truncated), records.encode(replace(result, prompt_computed=0)))
        for shard in range(shards):
            results: dict[int, RequestResult] = {}
            for row in read_shard(store, job.id, shard):
                if row.request and (data := known.get(_key(row.request, False)) or known.get(_key(row.request, True))):
                    results[row.index] = records.decode(Success, data, "")
            if any(isinstance(result, Success) and _depends_on_context(result) for result in results.values()):
                pin_context(store, job, context_of(earlier_id))  # Its other long texts must be cut at the same length.
            chunks = ChunkLog(store, job.id, shard)
            chunks.append(results)
            counters += chunks.counters
    if not counters.rows:
        note(
            f"Job {earlier_id} has none of these texts with the same {option_name('dimensions')} and prompt, so none "
            "is reused."
        )
    return counters


def _is_reusable(row: Row, result: Success, truncates_alike: bool) -> bool:
    if result.truncated and row.truncation:  # Its request does not say which of a template's cells was cut.
        return False
    return truncates_alike or not _depends_on_context(result)


def _depends_on_context(result: Success) -> bool:
    return result.truncated or any(answer.chunk for answer in result.answers[1:])


def _key(request: Request, is_truncated: bool) -> bytes:
    if not is_truncated and request.encoding.truncate_prompt_tokens == -1:  # Allowing it made no difference.
        request = replace(request, encoding=replace(request.encoding, truncate_prompt_tokens=None))
    embedding = request.embedding and replace(request.embedding, as_base64=False)
    reranking = request.reranking
    if reranking and not is_truncated:
        reranking = replace(reranking, truncated_text="longer")
    return xxhash.xxh3_128_digest(records.encode(replace(request, seed=0, embedding=embedding, reranking=reranking)))
