"""Runs one shard on a warm worker. It is safe to run a shard again, or twice at once."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.records import JobRecord, ModelPin, TokenLimits
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import records
from warmbatch.storage.store.base import Store
from warmbatch_worker.request import Request
from warmbatch_worker.result import Result, Success
from warmbatch_worker.worker import Feed

CHUNK_SECONDS = 2.0  # The most finished work that a crash can cost.
MOST_OPEN_SHARDS = 256  # Reached only by tiny shards, or when each shard has one very long answer left.


def rows_left(store: Store, job: JobRecord, shard: int, log: ChunkLog) -> list[Row]:
    return [row for row in read_shard(store, job.id, shard) if row.index not in log.rows]


def answer(rows: list[Row], job: JobRecord, pin: ModelPin, feed: Feed) -> Iterator[dict[int, Result]]:
    """A chunk's worth of results at a time, which may be none, until all have come or the worker stops."""
    yield {row.index: row.failure for row in rows if row.failure}
    shortened: set[int] = set()
    feed.submit(_requests(rows, job, partial(feed.fits, today=pin.template_time), shortened), pin.template_time)
    del rows  # One long answer should not keep a whole shard in memory.
    while not feed.done:
        last_round = feed.stopped
        yield {
            index: replace(result, truncated=True) if index in shortened and isinstance(result, Success) else result
            for index, result in feed.collect(CHUNK_SECONDS).items()
        }
        if feed.error:
            raise feed.error
        if last_round:
            return


def _requests(
    rows: list[Row], job: JobRecord, fits: Callable[[Request], bool], shortened: set[int]
) -> Iterator[tuple[int, Request]]:
    for row in rows:
        if row.request:
            request, is_shortened = request_of(row, job.question, job.limits, fits)
            if is_shortened:
                shortened.add(row.index)
            # What is shared shows in `cached_tokens`, so teams share nothing. No team's name holds a colon.
            yield row.index, replace(request, cache_salt=f"{job.terms.team}:{request.cache_salt}")


def request_of(
    row: Row, question: PromptSpec | None, limits: TokenLimits, fits: Callable[[Request], bool]
) -> tuple[Request, bool]:
    """As it goes to the model, and whether a cell was cut for that."""
    assert row.request
    request = _limited(row.request, limits)
    if not (question and row.shortening) or fits(request):
        return request, False
    shorter = _asker(records.encode(question)).shortened(
        row.shortening.cells, row.shortening.names, request.seed, lambda trial: fits(_limited(trial, limits))
    )
    return (replace(_limited(shorter, limits), adapter=request.adapter), True) if shorter else (request, False)


@lru_cache(16)
def _asker(question: bytes) -> RequestBuilder:
    return RequestBuilder(records.decode(PromptSpec, question, "question"))


def _limited(request: Request, limits: TokenLimits) -> Request:
    if limits.max_tokens is None or request.continuation is not None:
        return request
    least = min(request.stopping.min_tokens, limits.max_tokens)
    stopping = replace(request.stopping, max_tokens=limits.max_tokens, min_tokens=least, shrink_to_fit=True)
    return replace(request, stopping=stopping)
