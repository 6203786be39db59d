"""A job's progress over time, which the controller records in the names of empty keys."""

from typing import NamedTuple

from warmbatch.jobs.counters import Counters
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store
from warmbatch_worker.result import RunningRows

_SHARE_OF_AGE = 1 / 60  # With this, a job that takes a day has about 400 points.


class Point(NamedTuple):
    at: float
    rows: int
    prompt_tokens: int
    completion_tokens: int


def next_point(
    last: Point, began: float, counters: Counters, running: RunningRows, now: float, min_seconds: float
) -> Point | None:
    """Return a new point if one is due. Points get further apart as the job gets older."""
    point = Point(
        at=now,
        rows=counters.rows,
        # The tokens of running rows are lost with their worker, and the sums must not fall.
        prompt_tokens=max(last.prompt_tokens, counters.prompt_tokens + running.prompt_computed),
        completion_tokens=max(last.completion_tokens, counters.completion_tokens + running.completion_tokens),
    )
    if point[1:] <= last[1:] or now - last.at < max(min_seconds, (now - began) * _SHARE_OF_AGE):
        return None
    return point


def write_point(store: Store, job_id: str, point: Point) -> None:
    store.create(keys.timeline(job_id) + "{:016.3f}-{}-{}-{}".format(*point), [])
    purge_if_deleted(store, job_id)


def read_points(store: Store, job_id: str) -> list[Point]:
    entries = (name.split("-") for name in store.names(keys.timeline(job_id)))
    return [Point(float(at), *map(int, counts)) for at, *counts in entries]
