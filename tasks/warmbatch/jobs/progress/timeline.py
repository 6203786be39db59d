"""A job's progress over time, which the controller notes in the names of empty keys."""

from typing import NamedTuple

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store

LEAST_SECONDS = 5.0
_SHARE_OF_AGE = 1 / 60  # So a day's job has some 400 points.


class Point(NamedTuple):
    at: float
    rows: int
    prompt_tokens: int
    completion_tokens: int


def next_point(last: Point, began: float, totals: Counters, now: float) -> Point | None:
    if totals.rows <= last.rows or now - last.at < max(LEAST_SECONDS, (now - began) * _SHARE_OF_AGE):
        return None
    return Point(now, totals.rows, totals.prompt_tokens, totals.completion_tokens)


def note_point(store: Store, job_id: str, point: Point) -> None:
    store.create(keys.timeline(job_id) + "{:016.3f}-{}-{}-{}".format(*point), [])
    purge_if_deleted(store, job_id)


def read_points(store: Store, job_id: str) -> list[Point]:
    notes = (name.split("-") for name in store.names(keys.timeline(job_id)))
    return [Point(float(at), *map(int, counts)) for at, *counts in notes]
