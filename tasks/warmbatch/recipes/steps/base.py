"""What a step is, and what it is given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from warmbatch.recipes import items
from warmbatch.recipes.items import Item, Piece, Rejection
from warmbatch.recipes.records import Basis, Run
from warmbatch.recipes.step_jobs import Model
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import BadRequest

Verdicts = Iterable[Item | Rejection]
Process = Callable[[int, list[Item]], Verdicts]  # Takes a piece's rows, and the number of the round's rows before them.


@dataclass
class Work:
    """One step's part of one round."""

    store: Store
    run: Run
    basis: Basis
    round: int
    step: int
    pieces: int
    tokens: int = 0  # That its job used.

    @property
    def name(self) -> str:
        return f"{self.round + 1}.{self.step}"

    def piece(self, number: int) -> Piece:
        """As the step before left it."""
        return items.get(self.store, self.run.keys.round(self.round).piece(self.step - 1, number), Piece)

    def items(self) -> Iterator[Item]:
        return (item for number in range(self.pieces) for item in self.piece(number).items)


class Step:
    model: Model | None = None

    @contextmanager
    def prepared(self, work: Work) -> Iterator[Process]:
        """A step that needs the whole round, or a job, sees to that here. The others have only `handle`."""
        yield lambda _, rows: (verdict for item in rows for verdict in self._handled(item))

    def handle(self, item: Item) -> Verdicts:
        raise NotImplementedError

    def _handled(self, item: Item) -> Verdicts:
        try:
            return list(self.handle(item))
        except BadRequest as error:
            return [Rejection(item, str(error))]
