"""Takes one round from the source through the steps to its accepted rows. Whatever is stored is not done again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import msgspec

from warmbatch.formats.table.values.json_types import join, shape_of
from warmbatch.recipes import items
from warmbatch.recipes.items import Cells, Item, Piece, Rejected, Rejection
from warmbatch.recipes.pipeline import Pipeline
from warmbatch.recipes.records import Basis, Outcome, Plan, Run, Shapes, Stage
from warmbatch.recipes.source import draw_pieces
from warmbatch.recipes.steps.base import Process, Step, Verdicts, Work
from warmbatch.storage import records
from warmbatch.storage.keys import RoundKeys
from warmbatch.storage.store.base import Store

SURPLUS = "surplus"  # The step of a good row that came after the last one that was needed.

Watcher = Callable[[str, Piece], None]  # Sees each piece as a step leaves it.


@dataclass(frozen=True)
class Round:
    store: Store
    run: Run
    pipeline: Pipeline
    basis: Basis
    number: int
    watch: Watcher

    def go(self, plan: Plan, missing: int | None) -> Outcome:
        """Raises `Waiting` at a step whose job has not ended."""
        stages = [self._stage(0) or self._draw(plan)]
        for number, step in enumerate(self.pipeline.steps.values(), 1):
            stages.append(self._stage(number) or self._apply(number, step, stages[-1]))
        return self._accept(plan, stages, missing)

    @property
    def _keys(self) -> RoundKeys:
        return self.run.keys.round(self.number)

    def _stage(self, step: int) -> Stage | None:
        return records.read(self.store, self._keys.stage(step), Stage)

    def _draw(self, plan: Plan) -> Stage:
        drawn = draw_pieces(self.store, self.run, self.basis.first_row, plan, self.pipeline.quota)
        return self._fill(0, (partial(self._piece, 0, verdicts, []) for verdicts in drawn), tokens=0)

    def _apply(self, number: int, step: Step, before: Stage) -> Stage:
        work = Work(self.store, self.run, self.basis, self.number, number, len(before.sizes))
        starts = [0, *accumulate(before.sizes)]

        def make(process: Process, at: int) -> Piece:
            piece = work.piece(at)
            return self._piece(number, process(starts[at], piece.items), piece.rejected)

        with (step if starts[-1] else Step()).prepared(work) as process:  # Without rows, it needs no job.
            return self._fill(number, (partial(make, process, at) for at in range(work.pieces)), work.tokens)

    def _piece(self, step: int, verdicts: Verdicts, rejected: list[msgspec.Raw]) -> Piece:
        piece = Piece([], rejected, 0, "")
        for verdict in verdicts:
            if isinstance(verdict, Rejection):
                piece.rejected.append(_encoded(verdict.item, self.run.steps[step], verdict.reason))
                piece.faults += verdict.is_fault
                piece.reason = piece.reason or verdict.reason * verdict.is_fault
            else:
                piece.items.append(verdict)
        return piece

    def _fill(self, step: int, makers: Iterable[Callable[[], Piece]], tokens: int) -> Stage:
        sizes, faults, reason = [], 0, ""
        for at, make in enumerate(makers):
            key = self._keys.piece(step, at)
            if (piece := items.find(self.store, key, Piece)) is None:
                made = make()
                piece = made if items.put(self.store, key, made) else items.get(self.store, key, Piece)
            self.watch(self.run.steps[step], piece)
            sizes.append(len(piece.items))
            faults, reason = faults + piece.faults, reason or piece.reason
        return records.create_if_absent(self.store, self._keys.stage(step), Stage(sizes, faults, reason, tokens))

    def _accept(self, plan: Plan, stages: list[Stage], missing: int | None) -> Outcome:
        passed, pieces = sum(stages[-1].sizes), len(stages[-1].sizes)
        room = accepted = passed if missing is None else min(passed, missing)
        fruitful, used = 0, 0
        shapes: Shapes = {}
        rejected_shapes: Shapes = {}
        dimensions: dict[str, int] = {}
        for at in range(pieces):
            piece = items.get(self.store, self._keys.piece(len(stages) - 1, at), Piece)
            taken, surplus = piece.items[:room], piece.items[room:]
            rejected = piece.rejected + [_encoded(item, SURPLUS, "The dataset was full.") for item in surplus]
            items.put(self.store, self._keys.accepted(at), taken)
            items.put(self.store, self._keys.rejected(at), rejected)
            room -= len(taken)
            fruitful += len({item.path[0] for item in piece.items})
            _widen(shapes, (item.cells for item in taken))
            _widen(rejected_shapes, (msgspec.json.decode(each, type=Rejected).cells for each in rejected))
            if taken:
                used, dimensions = taken[-1].path[0] + 1, {name: len(v) // 4 for name, v in taken[0].vectors.items()}
        tokens = sum(stage.tokens for stage in stages)
        outcome = Outcome(
            plan.attempts, tokens, passed, fruitful, accepted, used, pieces, shapes, rejected_shapes, dimensions
        )
        return records.create_if_absent(self.store, self._keys.outcome, outcome)


def _encoded(item: Item, step: str, reason: str) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(Rejected(item.path[0], step, reason, item.cells)))


def _widen(shapes: Shapes, rows: Iterator[Cells]) -> None:
    for cells in rows:
        for name, value in cells.items():
            shapes[name] = join(shapes.get(name, "null"), shape_of(value))
