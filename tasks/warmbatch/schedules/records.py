"""A schedule's records: its definitions, and a log of what became of its due times."""

from bisect import bisect_left
from typing import Any, Literal

from msgspec import field

from warmbatch.recipes.recipe_file import RecipeFile
from warmbatch.recipes.records import check_format
from warmbatch.recipes.run_context import RunContext
from warmbatch.schedules.cron import local_time
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of

Overlap = Literal["skip", "wait", "allow"]


class Schedule(Record, frozen=True):
    format: int
    name: str
    cron: str
    timezone: str
    overlap: Overlap
    catch_up: int
    seed: int
    output: str | None
    priority: int
    labels: dict[str, str]
    retention: float | None
    script: RecipeFile | None = None  # Or these two, for a job.
    input: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    is_declared: bool = False
    is_removed: bool = False
    since: float = 0.0  # Only later times are due.
    version: int = 0

    def occasion(self, due: float) -> RunContext:
        seed = int(digest_of([self.seed, self.name, int(due)]), 16) % 2**53  # Any JSON reader keeps it exact.
        return RunContext.at(local_time(due, self.timezone), seed)


class Firing(Record, frozen=True):
    """Entry N is written only by someone who has read entry N-1, so no due time is in two."""

    number: int
    due: int  # The last, if it stands for several that were missed.
    verdict: Literal["run", "skipped", "missed"]
    at: float
    version: int
    count: int = 1
    last_run: int | None = None  # The number of the latest earlier entry that ran.
    missed_at: float = 0.0  # When an entry last did not run, this one included.

    @property
    def latest_run(self) -> int | None:
        return self.number if self.verdict == "run" else self.last_run


class Launch(Record, frozen=True):
    job: str | None = None
    run: str | None = None
    error: str | None = None
    input: str = ""  # With the offset there, it is where the next job begins.
    offset: int = 0


def definition_keys(store: Store) -> dict[str, str]:
    """Of each schedule's latest definition."""
    return {key.split("/")[-2]: key for key in store.list(keys.SCHEDULES)}


def read_schedule(store: Store, key: str) -> Schedule:
    if (data := fetch(store, key)) is None:
        raise records.missing(key)
    check_format(data, key, f"The schedule {key.split('/')[-2]}")
    return records.decode_checked(Schedule, data, key)


def latest_definition(store: Store, name: str) -> Schedule | None:
    versions = list(store.list(keys.schedule(name)))
    return read_schedule(store, versions[-1]) if versions else None


def read_firing(store: Store, name: str, number: int) -> Firing:
    return records.require(store, keys.entry(keys.firings(name), number), Firing)


def last_firing(store: Store, name: str) -> Firing | None:
    """By bisection, since years of them make a long listing."""

    def is_free(number: int) -> bool:
        return not records.exists(store, keys.entry(keys.firings(name), number))

    beyond = 1
    while not is_free(beyond - 1):
        beyond *= 4
    count = bisect_left(range(beyond), True, key=is_free)
    return read_firing(store, name, count - 1) if count else None


def read_launch(store: Store, name: str, number: int | None) -> Launch | None:
    return None if number is None else records.read(store, keys.entry(keys.launches(name), number), Launch)
