"""Turns a job's timeline into tokens a second over time, for a chart.

The timeline counts a row's tokens when the row ends, although they were computed while it ran. The difference between
two close points therefore says little, and each rate here is an average over a span that is long enough.
"""

from dataclasses import dataclass
from itertools import pairwise

from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.progress.timeline import read_points
from warmbatch.jobs.records import JobStart, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store

_MAX_SPANS = 40
# Rows that end soon after a silence were running during it. "Soon" is within this share of the silence's length.
_SHARE_OF_SILENCE = 0.5

Total = tuple[float, float]  # A time, and the tokens that were computed until then.


@dataclass(frozen=True)
class Span:
    start: float
    end: float
    tokens_per_second: float


def read_throughput(store: Store, status: Status) -> list[Span]:
    """Return the job's spans, up to its end or its latest point. Rows that it took from another job do not count."""
    seconds = status.seconds.run
    manifest = records.read(store, keys.manifest(status.job), Manifest)
    if not seconds or not manifest:
        return []
    reused = manifest.reused.tokens
    points = read_points(store, status.job)
    totals: list[Total] = [(point.at, point.prompt_tokens + point.completion_tokens - reused) for point in points]
    if status.ended_at:
        earlier = [total for total in totals if total[0] < status.ended_at]
        return even_spans(status.ended_at - seconds, [*earlier, (status.ended_at, status.per_second.tokens * seconds)])
    start = records.read(store, keys.start(status.job), JobStart)
    return even_spans(start.at, totals) if start else []


def even_spans(began: float, totals: list[Total]) -> list[Span]:
    """Return spans that cover the time from `began` to the last total. None is a short burst after a silence."""
    totals = [total for total in totals if total[0] > began]
    if not totals:
        return []
    shortest = (totals[-1][0] - began) / _MAX_SPANS
    edges: list[Total] = [(began, 0)]
    previous = burst_end = began

    def is_last_span_short() -> bool:
        return len(edges) > 1 and edges[-1][0] - edges[-2][0] < shortest

    for at, tokens in totals:
        total = (at, max(tokens, edges[-1][1]))  # A lost worker can set the count back.
        if at <= burst_end or is_last_span_short():
            edges[-1] = total
        else:
            edges.append(total)
        burst_end = max(burst_end, at + (at - previous) * _SHARE_OF_SILENCE)
        previous = at
    if is_last_span_short():
        del edges[-2]
    return [Span(start, end, (after - before) / (end - start)) for (start, before), (end, after) in pairwise(edges)]
