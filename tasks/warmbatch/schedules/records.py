"""A schedule's records: its definitions, and a log of what became of its due times."""

from typing import Any, Literal

from msgspec import field

from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.records import FORMAT
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.schedules.cron import local_time
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog, entry_number
from warmbatch.storage.store.base import Store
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


class Trigger(Record, frozen=True):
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


def definition_log(store: Store, name: str) -> NumberedLog[Schedule]:
    """Return the log of a schedule's definitions, numbered by their versions. The last one is in force."""

    def check(data: bytes, key: str) -> None:
        records.check_format(data, key, name=f"The schedule {name}", newest=FORMAT)

    return NumberedLog(store, keys.schedule(name), Schedule, check=check)


def trigger_log(store: Store, name: str) -> NumberedLog[Trigger]:
    return NumberedLog(store, keys.triggers(name), Trigger)


def launch_log(store: Store, name: str) -> NumberedLog[Launch]:
    return NumberedLog(store, keys.launches(name), Launch)


def latest_versions(store: Store) -> dict[str, int]:
    """Return the version of each schedule's latest definition, by the schedule's name. It takes one listing."""
    return {
        key.split("/")[-2]: number for key in store.list(keys.SCHEDULES) if (number := entry_number(key)) is not None
    }


def latest_definition(store: Store, name: str) -> Schedule | None:
    return definition_log(store, name).tail().last


def last_trigger(store: Store, name: str) -> Trigger | None:
    return trigger_log(store, name).tail_by_bisection().last  # Years of them would make a long listing.


def read_launch(store: Store, name: str, number: int | None) -> Launch | None:
    return None if number is None else launch_log(store, name).get(number)
