"""Turns stored rows into the requests that go to the model: within the job's token limit, and cut to fit if allowed."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.jobs.images import StoredImages
from warmbatch.jobs.records import JobRecord, TokenLimits
from warmbatch.storage import records
from warmbatch_worker.request import Request
from warmbatch_worker.result import RequestResult, Success

Fits = Callable[[Request], bool]  # Whether a request's prompt leaves room for its answer.


class ShardRequests:
    """Makes the requests of a shard's rows, and remembers which rows had a cell truncated."""

    def __init__(self, job: JobRecord, fits: Fits, images: StoredImages) -> None:
        self._job = job
        self._images = images
        self._fits = fits
        self._truncated: set[int] = set()

    def of(self, rows: Iterable[Row]) -> Iterator[tuple[int, Request]]:
        """Yield the index and the request of each row that has not failed already."""
        job = self._job
        for row in rows:
            if row.request and not row.failure:
                request, is_truncated = request_of(row, job.prompt_spec, job.limits, self._fits)
                if is_truncated:
                    self._truncated.add(row.index)
                request = self._images.fill(request)
                # What is shared shows in `cached_tokens`, so teams share nothing. No team's name holds a colon.
                yield row.index, replace(request, cache_salt=f"{job.options.team}:{request.cache_salt}")

    def with_truncation(self, results: dict[int, RequestResult]) -> dict[int, RequestResult]:
        """Return the results, with those of truncated rows marked as such."""
        marked = dict(results)
        for index in self._truncated.intersection(results):
            if isinstance(result := results[index], Success):
                marked[index] = replace(result, truncated=True)
        return marked


def request_of(row: Row, prompt_spec: PromptSpec | None, limits: TokenLimits, fits: Fits) -> tuple[Request, bool]:
    """Return the row's request as it goes to the model, and whether a cell was truncated for that."""
    assert row.request
    request = _limited(row.request, limits)
    if not (prompt_spec and row.truncation) or fits(request):
        return request, False
    shorter = _request_builder(records.encode(prompt_spec)).truncated_request(
        row.truncation.cells, row.truncation.names, request, lambda trial: fits(_limited(trial, limits))
    )
    if shorter is None:
        return request, False
    return replace(_limited(shorter, limits), adapter=request.adapter), True


@lru_cache(16)
def _request_builder(prompt_spec: bytes) -> RequestBuilder:
    return RequestBuilder(records.decode(PromptSpec, prompt_spec, "prompt spec"))


def _limited(request: Request, limits: TokenLimits) -> Request:
    if limits.max_tokens is None or request.continuation is not None:
        return request
    min_tokens = min(request.stopping.min_tokens, limits.max_tokens)
    stopping = replace(request.stopping, max_tokens=limits.max_tokens, min_tokens=min_tokens, shrink_to_fit=True)
    return replace(request, stopping=stopping)
