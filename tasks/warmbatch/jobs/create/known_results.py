"""The results that earlier jobs have, by the requests that they answer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import xxhash
from msgspec.structs import replace

from warmbatch.errors import CorruptRecord
from warmbatch.formats.row import Row
from warmbatch.jobs.records import JobRecord, ModelPin, TokenLimits
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.jobs.runner.pinning import read_context
from warmbatch.jobs.runner.requests import as_copy, within_limit, without_idle_seed
from warmbatch.notes import note
from warmbatch.storage import records
from warmbatch.storage.sorter import Index, disk_index
from warmbatch.storage.store.base import Store
from warmbatch_worker.request import Request
from warmbatch_worker.result import Success


class KnownResults:
    """Gives a row the result that a worker with the pin would compute for it, if an earlier job has that.

    A result that no limit has shaped is kept under a key without the limits, so it also serves for other ones.
    """

    def __init__(self, index: Index, pin: ModelPin, limits: TokenLimits) -> None:
        """`limits` are those of the job that is to get the results."""
        self._index = index
        self._pin = pin
        self._limits = limits
        self._has_search = "decoding" in pin.variant  # A search weighs its candidates by how long they may get.
        self.needs_context = False  # Whether a result that was found holds only in the pin's context.

    def add(self, row: Row, result: Success, limits: TokenLimits, has_same_context: bool) -> None:
        assert row.request
        request = within_limit(row.request, limits)
        if has_same_context or not _depends_on_context(request, result):
            key = _exact_key(request, row) if self._is_shaped_by_limits(request, result) else _loose_key(request)
            self._index.add(key, records.encode(as_copy(result)))

    def find(self, row: Row) -> Success | None:
        if not row.request or row.failure:
            return None
        request = within_limit(row.request, self._limits)
        result = self._get(_loose_key(request))
        if result is None or not self._is_within_limits(result, request, row):
            result = self._get(_exact_key(request, row))
        if result and _depends_on_context(request, result):
            self.needs_context = True
        return result

    def _get(self, key: bytes) -> Success | None:
        data = self._index.get(key)
        return records.decode(Success, data, "") if data else None

    def _is_shaped_by_limits(self, request: Request, result: Success) -> bool:
        has_unseen_samples = request.samples_per_prompt > request.n or self._has_search
        is_cut_off = any(choice.finish_reason == "length" for answer in result.answers for choice in answer.choices)
        was_shortened = result.truncated or (request.task == "generate" and _truncates_to_fit(request))
        return has_unseen_samples or is_cut_off or was_shortened

    def _is_within_limits(self, result: Success, request: Request, row: Row) -> bool:
        """Return whether the request would leave the prompt whole, and let each answer end as it did."""
        if request.task != "generate":
            return True
        limit = request.stopping.max_tokens
        longest = max((choice.token_count for answer in result.answers for choice in answer.choices), default=0)
        if _truncates_to_fit(request) or (limit is not None and longest > limit):
            return False
        if (limit is None or request.stopping.shrink_to_fit) and row.truncation is None:
            return True  # The limit gives way to the prompt.
        context = self._pin.context or 0
        answer_room = min(limit or 1, context - context // 2) if request.stopping.shrink_to_fit else limit or 0
        return result.prompt_tokens + answer_room <= context


@contextmanager
def known_results(
    store: Store, earlier: Sequence[JobRecord], pin: ModelPin, limits: TokenLimits
) -> Iterator[KnownResults]:
    """Read the successes of jobs that all have that pin, but for its context."""
    context_of = cache(lambda job_id: read_context(store, job_id))
    with disk_index() as index:
        known = KnownResults(index, pin, limits)
        for job in earlier:
            try:
                for row, result, source in RetryChain(store, job).rows():
                    if row.request and not row.failure and isinstance(result, Success):
                        has_same_option = source.limits.max_model_len == limits.max_model_len
                        known.add(row, result, source.limits, has_same_option and context_of(source.id) == pin.context)
            except CorruptRecord:  # That must not stop a job which can do without it.
                note(f"Job {job.id} is damaged, so some of its rows are not reused.")
        yield known


def _depends_on_context(request: Request, result: Success) -> bool:
    return request.task == "generate" or result.truncated or any(answer.chunk for answer in result.answers[1:])


def _truncates_to_fit(request: Request) -> bool:
    return request.encoding.truncate_prompt_tokens == -1


def _exact_key(request: Request, row: Row) -> bytes:
    return _digest(request, b"exact", records.encode(row.truncation) if row.truncation else b"")


def _loose_key(request: Request) -> bytes:
    stopping = replace(request.stopping, max_tokens=None, shrink_to_fit=False)
    encoding = (
        replace(request.encoding, truncate_prompt_tokens=None) if _truncates_to_fit(request) else request.encoding
    )
    reranking = request.reranking and replace(request.reranking, truncated_text="longer")
    return _digest(replace(request, stopping=stopping, encoding=encoding, reranking=reranking))


def _digest(request: Request, *more: bytes) -> bytes:
    if request.embedding:  # That is only how the reply spells the vector.
        request = replace(request, embedding=replace(request.embedding, as_base64=False))
    return xxhash.xxh3_128_digest(b"".join((records.encode(without_idle_seed(request)), *more)))
