"""What a step is, and what it is given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import RecipeRow, Rejection, RowBatch
from warmbatch.recipes.state.records import Baseline, Run
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import BadRequest

StepOutput = Iterable[RecipeRow | Rejection]
Process = Callable[
    [int, list[RecipeRow]], StepOutput
]  # Takes a piece's rows, and the number of the round's rows before them.


@dataclass
class StepRun:
    """One step's part of one round."""

    store: Store
    run: Run
    basis: Baseline
    round: int
    step: int
    pieces: int
    tokens: int = 0  # That its job used.

    @property
    def name(self) -> str:
        return f"{self.round + 1}.{self.step}"

    def piece(self, number: int) -> RowBatch:
        """As the step before left it."""
        return batches.get(self.store, self.run.keys.round(self.round).piece(self.step - 1, number), RowBatch)

    def items(self) -> Iterator[RecipeRow]:
        return (item for number in range(self.pieces) for item in self.piece(number).items)


class RecipeStep:
    model: StepModel | None = None

    @contextmanager
    def prepared(self, work: StepRun) -> Iterator[Process]:
        """A step that needs the whole round, or a job, sees to that here. The others have only `handle`."""
        yield lambda _, rows: (verdict for item in rows for verdict in self._handled(item))

    def handle(self, item: RecipeRow) -> StepOutput:
        raise NotImplementedError

    def _handled(self, item: RecipeRow) -> StepOutput:
        try:
            return list(self.handle(item))
        except BadRequest as error:
            return [Rejection(item, str(error))]
