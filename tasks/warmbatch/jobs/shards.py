"""Splits rows into shards, ordered by text so that rows with a shared prefix are neighbours across the whole job.

An encoder's texts are ordered by length instead, so that neighbours pad each other least.
"""

import struct
import time
from array import array
from collections.abc import Callable, Iterable, Iterator

import xxhash

from warmbatch.formats.row import Row
from warmbatch.jobs.constraints import SharedConstraints
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.records import FORMAT, JobRecord, Manifest
from warmbatch.notes import collected_notes
from warmbatch.storage import checksums, keys, records
from warmbatch.storage.sorter import Sorter, disk_sorter
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.request import Chat, Request

SHARD_ROWS = 1000
# A shard is held in memory while it runs, so long rows make for fewer of them.
_SHARD_TOKENS = 2_000_000
_BYTES_PER_TOKEN = 4
_USUAL_ANSWER_TOKENS = 512
_TOKENS_PER_VECTOR = 1024
_SHORT_CONTEXT = 256  # An embedding model's context, which limits its chunks, is seldom shorter.
_TOKENS_PER_IMAGE = 1000  # In a prompt. Its bytes count too, but only once for the rows that share it.
_IMAGE_BYTES_PER_TOKEN = 32
_TOKENS_PER_SAMPLE = 64  # What a sample's bookkeeping weighs.
_WEIGHTS = struct.Struct(">QQQ")  # A row's own tokens, its images' bytes in tokens, and a digest of its images.


def shard_rows_by_text(
    store: Store, job: JobRecord, rows: Iterable[Row], reuse: Callable[[list[int]], Counters] | None = None
) -> Manifest:
    """Store the shards and then the manifest. The same rows give the same shards, so it can simply be repeated.

    `reuse` gets the shards' sizes, and stores the results that are already known. The notes that this thread is
    collecting go into the manifest.
    """
    began = time.perf_counter()
    if job.format < FORMAT:
        _discard_older_shards(store, job)
    constraints = SharedConstraints(store, job.id)
    with disk_sorter() as by_text:
        for row in rows:
            # Workers of format 4 may take a job of that format, and would not see a constraint that is stored apart.
            line = records.encode(constraints.taken_out_of(row) if job.format == FORMAT else row)
            tokens = len(line) // _BYTES_PER_TOKEN
            if row.request:
                tokens += _result_tokens(row.request, tokens, job.limits.max_tokens)
            images = row.request.images if row.request else []
            weights = _WEIGHTS.pack(
                tokens + _TOKENS_PER_IMAGE * len(images),
                sum(image.size for image in images) // _IMAGE_BYTES_PER_TOKEN,
                xxhash.xxh3_64_intdigest("".join(image.digest for image in images).encode()),
            )
            by_text.add(_sort_key(row.request) if row.request else b"", row.index, weights + line)
        sizes = write_shards(store, job, _shards(by_text, job.shard_rows))
    reused = reuse(sizes) if reuse else Counters()
    manifest = Manifest(
        shard_rows=sizes,
        seconds=time.perf_counter() - began,
        reused=reused,
        at=max(time.time(), job.created_at),
        notes=collected_notes(),
    )
    return records.create_if_absent(store, keys.manifest(job.id), manifest)


def write_shards(store: Store, job: JobRecord, shards: Iterable[list[bytes]]) -> list[int]:
    """Store each list of encoded rows as a shard, and return the shards' sizes."""
    sizes = []
    for number, lines in enumerate(shards):
        if lines:
            key = keys.shard(job.id, number)
            store.create(key, [checksums.with_field(key, b"".join(lines))])
        sizes.append(len(lines))
    return sizes


def read_shard(store: Store, job_id: str, number: int) -> list[Row]:
    key = keys.shard(job_id, number)
    if (data := fetch(store, key)) is None:
        raise records.missing(key)
    checksums.check_field(key, data)
    lines = data.splitlines()
    if not checksums.has_field(data):  # Then only the manifest can show that lines are missing.
        manifest = records.require(store, keys.manifest(job_id), Manifest)
        if len(lines) != manifest.shard_rows[number]:
            raise checksums.corrupt_record(key)
    constraints = SharedConstraints(store, job_id)
    return [constraints.put_into(records.decode(Row, line, key)) for line in lines]


def _discard_older_shards(store: Store, job: JobRecord) -> None:
    """Remove the shards that format 4 left without a manifest. Today's shards may divide the rows differently."""
    first_keys = keys.table_columns(job.id), keys.shard(job.id, 0)
    is_older = any((data := fetch(store, key)) and not checksums.has_field(data) for key in first_keys)
    if is_older and not records.exists(store, keys.manifest(job.id)):
        for folder in (keys.chunks(job.id), keys.shards(job.id), keys.table(job.id)):
            store.delete_all(folder)


def _shards(by_text: Sorter, max_rows: int) -> Iterator[list[bytes]]:
    lines: list[bytes] = []
    tokens = 0
    last_images = None
    for _, _, value in by_text:
        own_tokens, image_tokens, images = _WEIGHTS.unpack_from(value)
        # The rows about one image stay together if they can, since another worker would have to encode it again.
        room = 2 * _SHARD_TOKENS if image_tokens and images == last_images else _SHARD_TOKENS
        if len(lines) >= max_rows or tokens >= room:
            yield lines
            lines = []
            tokens = 0
        tokens += own_tokens if lines and images == last_images else own_tokens + image_tokens
        lines.append(value[_WEIGHTS.size :])
        last_images = images
    if lines:
        yield lines


def _sort_key(request: Request) -> bytes:
    """Sort by adapter first, since adapters share no prefixes and a step with fewer of them is quicker."""
    adapter = b"\xff" + request.adapter.encode() + b"\0" if request.adapter else b""
    return adapter + _text_of(request)


def _text_of(request: Request) -> bytes:
    prompt = request.prompts[0]
    if request.task != "generate":  # Longest first, and equal ones together.
        assert not isinstance(prompt, Chat)
        query = request.reranking.queries[0] if request.reranking else ""
        return (2**62 - len(query) - len(prompt)).to_bytes(8) + f"{query}{prompt}".encode()
    if isinstance(prompt, list):
        return b"\0".join((request.cache_salt.encode(), b"ids", array("I", prompt).tobytes()))
    if isinstance(prompt, str):
        return "\0".join((request.cache_salt, "text", prompt)).encode()
    assert isinstance(prompt, Chat)
    turns = (part for message in prompt.messages for part in (message["role"], message["content"]))
    digests = (image.digest for image in prompt.images)
    return "\0".join((request.cache_salt, "chat", *digests, str(prompt.template_variables), *turns)).encode()


def _result_tokens(request: Request, prompt_tokens: int, max_tokens: int | None) -> int:
    """Estimate the memory that the request's result will take, in tokens."""
    if request.embedding:
        vectors = len(request.prompts)
        if chunking := request.embedding.chunking:
            vectors += prompt_tokens // max(1, min(chunking.tokens, _SHORT_CONTEXT) - chunking.overlap)
        return vectors * _TOKENS_PER_VECTOR
    if request.reranking:  # Each pair has its own copy of the query.
        query_tokens = len(request.reranking.queries[0]) // _BYTES_PER_TOKEN
        return len(request.prompts) * (query_tokens + _TOKENS_PER_SAMPLE)
    if request.classifies:
        return _TOKENS_PER_SAMPLE
    answer = max_tokens or request.stopping.max_tokens or _USUAL_ANSWER_TOKENS
    prompts = len(request.prompts)
    each = answer + request.reporting.entries(prompt_tokens // prompts, answer) + _TOKENS_PER_SAMPLE
    return min(prompts * request.samples_per_prompt * each, _SHARD_TOKENS)
