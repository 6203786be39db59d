"""Turns stored rows into the requests that go to the model: within the job's token limit, and cut to fit if allowed."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import xxhash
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
    """Makes the requests of a shard's rows, and turns their results into those of the rows."""

    def __init__(self, job: JobRecord, fits: Fits, images: StoredImages) -> None:
        self._job = job
        self._images = images
        self._fits = fits
        self._truncated: set[int] = set()
        self._equal_rows: dict[int, list[int]] = {}  # For a row that is run, the later ones that ask the same.

    def of(self, rows: Iterable[Row]) -> Iterator[tuple[int, Request]]:
        """Yield the index and the request of each row that has not failed already, and repeats no other."""
        job = self._job
        first_rows: dict[bytes, int] = {}
        for row in rows:
            if row.request and not row.failure:
                request, is_truncated = request_of(row, job.prompt_spec, job.limits, self._fits)
                if is_truncated:
                    self._truncated.add(row.index)
                if (first := first_rows.setdefault(request_digest(request), row.index)) != row.index:
                    self._equal_rows.setdefault(first, []).append(row.index)
                    continue
                request = self._images.fill(request)
                # What is shared shows in `cached_tokens`, so teams share nothing. No team's name holds a colon.
                yield row.index, replace(request, cache_salt=f"{job.options.team}:{request.cache_salt}")

    def row_results(self, results: dict[int, RequestResult]) -> dict[int, RequestResult]:
        """Return the results and those of the rows that ask the same, with those of truncated rows marked as such."""
        marked = dict(results)
        for first in self._equal_rows.keys() & results.keys():
            result = results[first]
            marked |= dict.fromkeys(self._equal_rows[first], as_copy(result) if isinstance(result, Success) else result)
        for index in self._truncated.intersection(marked):
            if isinstance(result := marked[index], Success):
                marked[index] = replace(result, truncated=True)
        return marked


def request_of(row: Row, prompt_spec: PromptSpec | None, limits: TokenLimits, fits: Fits) -> tuple[Request, bool]:
    """Return the row's request as it goes to the model, and whether a cell was truncated for that."""
    assert row.request
    request = within_limit(row.request, limits)
    if not (prompt_spec and row.truncation) or fits(request):
        return request, False
    shorter = _request_builder(records.encode(prompt_spec)).truncated_request(
        row.truncation.cells, row.truncation.names, request, lambda trial: fits(within_limit(trial, limits))
    )
    if shorter is None:
        return request, False
    return replace(within_limit(shorter, limits), adapter=request.adapter), True


@lru_cache(16)
def _request_builder(prompt_spec: bytes) -> RequestBuilder:
    return RequestBuilder(records.decode(PromptSpec, prompt_spec, "prompt spec"))


def request_digest(request: Request) -> bytes:
    """Return a digest that is the same for requests that get the same answer."""
    return xxhash.xxh3_128_digest(records.encode(without_idle_seed(request)))


def without_idle_seed(request: Request) -> Request:
    """Return the request without its seed, if it draws nothing at random."""
    return request if request.task == "generate" and request.sampling.temperature else replace(request, seed=0)


def as_copy(result: Success) -> Success:
    """Return the result for another row that asks the same, and so has cost nothing."""
    return replace(result, prompt_computed=0, first_token_seconds=0.0, drafted=0, accepted=0)


def within_limit(request: Request, limits: TokenLimits) -> Request:
    """Return the request with the job's token limit, if that has one."""
    if limits.max_tokens is None or request.continuation is not None:
        return request
    min_tokens = min(request.stopping.min_tokens, limits.max_tokens)
    stopping = replace(request.stopping, max_tokens=limits.max_tokens, min_tokens=min_tokens, shrink_to_fit=True)
    return replace(request, stopping=stopping)
