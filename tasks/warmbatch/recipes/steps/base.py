"""What a step is, and what it is given.

To add a step, write a module with a `StepOptions` for its keys and a `RecipeStep`, and add a line to
`definition/step_types.py`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmbatch.jobs.options import Options
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import RecipeRow, Rejection, RowBatch
from warmbatch.recipes.state.records import Baseline, Run, StoredTable
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.fields import TableFile
from warmbatch.storage.store.base import Store
from warmbatch.validation.yaml_file import Place
from warmbatch_worker.errors import BadRequest

StepOutput = Iterable[RecipeRow | Rejection]
# It is given the index in the round of a batch's first row, and the batch's rows.
BatchProcessor = Callable[[int, list[RecipeRow]], StepOutput]


class StepOptions(Options):
    """The keys that a step has in the recipe's file."""

    def tables(self) -> Iterable[tuple[Place, TableFile]]:
        """Return each table that the step reads, with its place among the step's keys."""
        return ()

    @property
    def reads_earlier_runs(self) -> bool:
        return False


class FanOut:
    """Tracks how many rows one attempt can have become, from which rounds and batches are sized."""

    def __init__(self) -> None:
        self.rows = 1  # The most at the present step, not counting steps whose fan-out is unknown.
        self.peak_rows = 1  # The most at any step so far.
        self.is_bounded = True  # Every step's fan-out has been known.
        self._path_length = 1
        self._before_samples: list[tuple[int, int]] = []  # The path length and the rows before each step with samples.

    @property
    def has_samples(self) -> bool:
        return bool(self._before_samples)

    def add_samples(self, samples: int) -> None:
        """Note a step that makes this many rows of each."""
        if samples > 1:
            self._before_samples.append((self._path_length, self.rows))
        self._path_length += 1
        self.rows *= samples
        self.peak_rows = max(self.peak_rows, self.rows)

    def add_unknown(self) -> None:
        """Note a step that makes any number of rows of each."""
        self._path_length += 1
        self.is_bounded = False

    def collapse_samples(self) -> int:
        """Note a step that keeps one of the latest samples. Return how much of their paths such samples share."""
        path_length, self.rows = self._before_samples.pop()
        return path_length


@dataclass(frozen=True)
class BuildContext:
    """What a step's constructor checks itself against. It adds its own columns and fan-out for the steps after it."""

    columns: ColumnSchema
    tables: dict[str, StoredTable]  # It is empty while a recipe is checked without its tables.
    default_model: str | None
    default_revision: str | None
    fan_out: FanOut = field(default_factory=FanOut)
    earlier_steps: list["RecipeStep"] = field(default_factory=list)


@dataclass
class StepRun:
    """One step's part of one round."""

    store: Store
    run: Run
    baseline: Baseline
    round: int
    step: int
    batch_count: int
    tokens: int = 0  # A step adds the tokens that its job used.

    @property
    def name(self) -> str:
        return f"{self.round + 1}.{self.step}"

    def input_batch(self, number: int) -> RowBatch:
        """Return a batch as the step before left it."""
        return batches.require(self.store, self.run.keys.round(self.round).batch(self.step - 1, number), RowBatch)

    def input_rows(self) -> Iterator[RecipeRow]:
        for number in range(self.batch_count):
            yield from self.input_batch(number).rows


class RecipeStep:
    """A step that looks at one row at a time implements `process_row`. Any other implements `processor`."""

    model: StepModel | None = None

    def process_row(self, row: RecipeRow) -> StepOutput:
        """Return what becomes of the row. Raising `BadRequest` rejects it."""
        raise NotImplementedError

    @contextmanager
    def processor(self, step_run: StepRun) -> Iterator[BatchProcessor]:
        """Do whatever needs the whole round or a job, and give the function that then processes each batch."""
        yield self._process_each_row

    def _process_each_row(self, first_index: int, rows: list[RecipeRow]) -> StepOutput:
        for row in rows:
            try:
                output = list(self.process_row(row))
            except BadRequest as error:
                output = [Rejection(row, str(error))]
            yield from output
