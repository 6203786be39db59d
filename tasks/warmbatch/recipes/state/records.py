"""The records of a recipe's run, and how runs are found."""

import re
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, Literal

from msgspec import field

from warmbatch.errors import UnknownJob
from warmbatch.recipes.definition.spec import NAME, Recipe
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.storage import keys, records
from warmbatch.storage.numbered_log import NumberedLog
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.record import Record

FORMAT = 1  # Of everything stored for recipes and schedules.

Shapes = dict[str, Any]


class StoredTable(Record, frozen=True):
    digest: str
    shapes: Shapes
    sizes: list[int]  # Each piece's rows.

    @property
    def rows(self) -> int:
        return sum(self.sizes)


class StoredRunOptions(Record, frozen=True):
    """What the command or the schedule adds to the recipe."""

    continues: bool = False
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    retention: float | None = None


class Run(Record, frozen=True):
    format: int
    id: str
    name: str
    created_at: float
    text: str  # The file as it was written.
    given: dict[str, Any]  # Its values, with the schemas that it names.
    occasion: RunContext
    source: str  # Its address, for the next run to see whether it is the same.
    tables: dict[str, StoredTable]  # By their path in the file.
    steps: list[str]  # Their labels, from the source on.
    terms: StoredRunOptions
    notes: list[str] = field(default_factory=list)  # What was noted while its tables were read.

    @property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.given)

    @property
    def keys(self) -> keys.RunKeys:
        return keys.RunKeys(self.id)


class QueuedRun(Record, frozen=True):
    """The mark of a run that the fleet is to go on with."""

    output: str | None = None


class Baseline(Record, frozen=True):
    """What the earlier runs had left when this one began."""

    earlier: list[str] = field(default_factory=list)
    first_row: int = 0


class RoundPlan(Record, frozen=True):
    first: int
    attempts: int


class StepResult(Record, frozen=True):
    """A step that has been through a round."""

    sizes: list[int]  # The rows that it left in each piece.
    faults: int
    reason: str
    tokens: int


class RoundResult(Record, frozen=True):
    """Of a round."""

    attempts: int
    tokens: int
    passed: int  # Rows that came through every step,
    fruitful: int  # from so many attempts.
    accepted: int
    used: int  # The run's attempts up to the last accepted row.
    pieces: int
    shapes: Shapes
    rejected_shapes: Shapes
    dimensions: dict[str, int]


class RunEnd(Record, frozen=True):
    ended_at: float
    rounds: int
    next_row: int  # Of the source.
    shapes: Shapes  # Of the dataset's columns. A vector's is None,
    vectors: dict[str, str]  # and this has its digest.
    shortfall: str | None = None


class PublishedDataset(Record, frozen=True):
    address: str


class RunFailure(Record, frozen=True):
    """Why the fleet gave a run up. Submitting it again goes on from there."""

    state: Literal["failed", "cancelled"]
    error: str
    at: float


def failure_log(store: Store, run: Run) -> NumberedLog[RunFailure]:
    return NumberedLog(store, run.keys.failures, RunFailure)


def find_run(store: Store, run_id: str) -> Run | None:
    key = keys.RunKeys(run_id).run
    if (data := fetch(store, key)) is None:
        return None
    records.check_format(data, key, name=f"Run {run_id}", newest=FORMAT)
    return records.decode_checked(Run, data, key)


def run_ids(store: Store, name: str) -> Iterator[str]:
    """Newest first."""
    return (key.rpartition("/")[2] for key in store.list(keys.runs_of(name))) if re.fullmatch(NAME, name) else iter(())


def published_ids(store: Store, name: str) -> Iterator[str]:
    return (each for each in run_ids(store, name) if records.exists(store, keys.RunKeys(each).published))


def latest_complete(store: Store, name: str) -> Run | None:
    ends = ((each, records.read(store, keys.RunKeys(each).end, RunEnd)) for each in published_ids(store, name))
    return next(filter(None, (find_run(store, each) for each, end in ends if end and not end.shortfall)), None)


def latest_dataset(store: Store, name: str) -> str | None:
    replaced = set()  # By later runs that fell short.
    for place in map(keys.RunKeys, published_ids(store, name)):
        end, published = records.read(store, place.end, RunEnd), records.read(store, place.published, PublishedDataset)
        if end and published and published.address not in replaced:
            if not end.shortfall:
                return published.address
            replaced.add(published.address)
    return None


def resolve_run(store: Store, reference: str) -> Run:
    """By its id, or the newest of a recipe by that name."""
    ids = [reference] * bool(re.fullmatch(records.ID, reference))
    if run := next(filter(None, (find_run(store, each) for each in (*ids, *run_ids(store, reference)))), None):
        return run
    raise UnknownJob(f"There is no run or recipe {reference!r} in {store}; `warmbatch recipe status` lists them.")


def round_results(store: Store, run_id: str) -> Iterator[RoundResult]:
    for number in count():
        if (outcome := records.read(store, keys.RunKeys(run_id).round(number).outcome, RoundResult)) is None:
            return
        yield outcome


def queued_run_ids(store: Store, name: str) -> list[str]:
    """Those that the fleet has yet to finish, newest first."""
    return list(store.names(keys.active_run(name, "")))


def newest_runs(store: Store) -> Iterator[Run]:
    """Of each recipe, and any older ones that it is waiting for."""
    for name in store.folders(keys.RECIPES):
        for newest in islice(filter(None, (find_run(store, each) for each in run_ids(store, name))), 1):
            yield newest
            yield from filter(
                None, (find_run(store, each) for each in queued_run_ids(store, name) if each != newest.id)
            )
