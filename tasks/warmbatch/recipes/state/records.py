"""The records of a recipe's run. Where a field has a `name`, that is its name in the stored JSON."""

from typing import Any, Literal

from msgspec import field

from warmbatch.recipes.state.run_context import RunContext
from warmbatch.storage.keys import RunKeys
from warmbatch_worker.record import Record

FORMAT = 1  # It covers everything that is stored for recipes and schedules.

DatasetFormat = Literal["parquet", "jsonl"]
ColumnTypes = dict[str, Any]  # Each column's JSON type, by the column's name.


class StoredTable(Record, frozen=True):
    """The description of a run's own copy of a table."""

    digest: str
    column_types: ColumnTypes = field(name="shapes")
    batch_sizes: list[int] = field(name="sizes")

    @property
    def rows(self) -> int:
        return sum(self.batch_sizes)


class StoredRunOptions(Record, frozen=True):
    """The options that the command or the schedule adds to the recipe."""

    continues: bool = False
    priority: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    retention: float | None = None


class Run(Record, frozen=True):
    format: int
    id: str
    name: str
    created_at: float
    text: str  # The recipe's file as it was written.
    values: dict[str, Any] = field(name="given")  # The parsed file, with the JSON schemas that it names filled in.
    context: RunContext = field(name="occasion")
    source: str  # The source table's address, by which the next run sees whether it has the same one.
    tables: dict[str, StoredTable]  # The key is the table's path as the file has it.
    steps: list[str]  # The steps' labels. The first is the source's.
    options: StoredRunOptions = field(name="terms")
    notes: list[str] = field(default_factory=list)  # What was noted while the tables were read.

    @property
    def keys(self) -> RunKeys:
        return RunKeys(self.id)


class QueuedRun(Record, frozen=True):
    """The marker of a run that the fleet is to work on. It is deleted when the run is published or given up."""

    output: str | None = None


class Baseline(Record, frozen=True):
    """What the earlier runs had left when this one began."""

    earlier_runs: list[str] = field(name="earlier", default_factory=list)
    first_row: int = 0  # The source row at which this run starts.


class RoundPlan(Record, frozen=True):
    """The attempts that one round makes. An attempt is one draw from the source and the samplers."""

    first_attempt: int = field(name="first")
    attempts: int


class StepResult(Record, frozen=True):
    """What one step did in one round."""

    batch_sizes: list[int] = field(name="sizes")  # How many rows it left in each batch.
    rejected_count: int = field(name="faults")
    first_reason: str = field(name="reason")
    tokens: int


class RoundResult(Record, frozen=True):
    attempts: int
    tokens: int
    passed: int  # How many rows came through every step.
    passed_attempts: int = field(name="fruitful")  # How many attempts those rows came from.
    accepted: int  # How many of those rows the dataset had room for.
    used_attempts: int = field(name="used")  # The run's attempts up to its last accepted row, or 0 without one.
    batches: int = field(name="pieces")
    column_types: ColumnTypes = field(name="shapes")
    rejected_column_types: ColumnTypes = field(name="rejected_shapes")
    dimensions: dict[str, int]  # The length of each embedding, by its digest.


class RunEnd(Record, frozen=True):
    ended_at: float
    rounds: int
    next_row: int  # The source row at which a run with --continue starts.
    column_types: ColumnTypes = field(name="shapes")  # The dataset's columns. An embedding's type is None.
    vector_digests: dict[str, str] = field(name="vectors")  # The digest of each embedding column.
    shortfall: str | None = None  # Why the run has fewer rows than it should.

    @property
    def state(self) -> Literal["completed", "short"]:
        return "short" if self.shortfall else "completed"


class PublishedDataset(Record, frozen=True):
    address: str


class RunFailure(Record, frozen=True):
    """Why the fleet gave a run up. Submitting the run again goes on from there."""

    state: Literal["failed", "cancelled"]
    error: str
    at: float
