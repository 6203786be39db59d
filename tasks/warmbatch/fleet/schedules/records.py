"""A schedule's records: its definitions, and a log of what became of its due times."""

from typing import Any, Literal

from msgspec import field

from warmbatch.fleet.schedules.cron import local_time
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.records import FORMAT
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog, entry_number
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.startup_cache import digest_of

Overlap = Literal["skip", "wait", "allow"]
Decision = Literal["run", "skipped", "missed"]


class Schedule(Record, frozen=True):
    """One version of a schedule's definition. It has either `recipe_file`, or a job's `input` and `options`."""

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
    recipe_file: RecipeFile | None = field(name="script", default=None)
    input: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    is_declared: bool = False  # It comes from a file of schedules, and only that file may change it.
    is_removed: bool = False
    since: float = 0.0  # Only later times are due.
    version: int = 0

    @property
    def run_labels(self) -> dict[str, str]:
        return self.labels | {"schedule": self.name}

    def output_address(self, context: RunContext) -> str | None:
        return context.path(self.output) if self.output else None

    def output_of(self, trigger: "Trigger") -> str | None:
        context = self.run_context(trigger.due)
        return context.path(trigger.output) if trigger.output else self.output_address(context)

    def run_context(self, due: float) -> RunContext:
        """Return the date and the seed of the run that is due at this time."""
        seed = int(digest_of([self.seed, self.name, int(due)]), 16) % 2**53  # Any JSON reader keeps it exact.
        return RunContext.at(local_time(due, self.timezone), seed)


class Trigger(Record, frozen=True):
    """What became of a due time. Entry N is written only by someone who has read entry N-1.

    So no due time is in two entries.
    """

    number: int
    due: int  # If the entry stands for several missed times, this is the last of them.
    decision: Decision = field(name="verdict")
    at: float
    version: int  # The version of the definition that was in force.
    count: int = 1  # How many due times the entry stands for.
    last_run: int | None = None  # The number of the latest earlier entry that ran.
    missed_at: float = 0.0  # When a due time was last missed or skipped, this one included.
    output: str | None = None  # It replaces the schedule's, for a run that a user has fired.

    @property
    def latest_run(self) -> int | None:
        return self.number if self.decision == "run" else self.last_run


class Launch(Record, frozen=True):
    """What a trigger started: a job, a run, or nothing. The next job goes on at `offset` if it has the same `input`."""

    job: str | None = None
    run: str | None = None
    error: str | None = None
    input: str = ""
    offset: int = 0
    earlier_job: str | None = None  # If nothing was started: the job that was last.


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


def is_unlaunched(store: Store, name: str, trigger: Trigger) -> bool:
    """Return whether the trigger decided to run, and nothing has been started for it yet."""
    return trigger.decision == "run" and read_launch(store, name, trigger.number) is None


def is_launching(store: Store, name: str | None) -> bool:
    """Return whether a schedule has that name, and has a run that any controller will go on starting."""
    last = last_trigger(store, name) if name and name in latest_versions(store) else None
    return bool(name and last and is_unlaunched(store, name, last))


def read_launch(store: Store, name: str, number: int | None) -> Launch | None:
    return None if number is None else launch_log(store, name).get(number)
