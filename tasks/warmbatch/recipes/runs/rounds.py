"""Takes one round from the source through the steps to its accepted rows. Whatever is stored is not done again."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import msgspec

from warmbatch.formats.table.values.json_types import join, shape_of
from warmbatch.recipes.definition.pipeline import Pipeline
from warmbatch.recipes.runs.source import draw_pieces
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import Cells, RecipeRow, RejectedRow, Rejection, RowBatch
from warmbatch.recipes.state.records import Baseline, RoundPlan, RoundResult, Run, Shapes, StepResult
from warmbatch.recipes.steps.base import Process, RecipeStep, StepOutput, StepRun
from warmbatch.storage import records
from warmbatch.storage.keys import RoundKeys
from warmbatch.storage.store.base import Store

SURPLUS = "surplus"  # The step of a good row that came after the last one that was needed.

Watcher = Callable[[str, RowBatch], None]  # Sees each piece as a step leaves it.


@dataclass(frozen=True)
class RoundRunner:
    store: Store
    run: Run
    pipeline: Pipeline
    basis: Baseline
    number: int
    watch: Watcher

    def go(self, plan: RoundPlan, missing: int | None) -> RoundResult:
        """Raises `Waiting` at a step whose job has not ended."""
        stages = [self._stage(0) or self._draw(plan)]
        for number, step in enumerate(self.pipeline.steps.values(), 1):
            stages.append(self._stage(number) or self._apply(number, step, stages[-1]))
        return self._accept(plan, stages, missing)

    @property
    def _keys(self) -> RoundKeys:
        return self.run.keys.round(self.number)

    def _stage(self, step: int) -> StepResult | None:
        return records.read(self.store, self._keys.stage(step), StepResult)

    def _draw(self, plan: RoundPlan) -> StepResult:
        drawn = draw_pieces(self.store, self.run, self.basis.first_row, plan, self.pipeline.quota)
        return self._fill(0, (partial(self._piece, 0, verdicts, []) for verdicts in drawn), tokens=0)

    def _apply(self, number: int, step: RecipeStep, before: StepResult) -> StepResult:
        work = StepRun(self.store, self.run, self.basis, self.number, number, len(before.sizes))
        starts = [0, *accumulate(before.sizes)]

        def make(process: Process, at: int) -> RowBatch:
            piece = work.piece(at)
            return self._piece(number, process(starts[at], piece.items), piece.rejected)

        with (step if starts[-1] else RecipeStep()).prepared(work) as process:  # Without rows, it needs no job.
            return self._fill(number, (partial(make, process, at) for at in range(work.pieces)), work.tokens)

    def _piece(self, step: int, verdicts: StepOutput, rejected: list[msgspec.Raw]) -> RowBatch:
        piece = RowBatch([], rejected, 0, "")
        for verdict in verdicts:
            if isinstance(verdict, Rejection):
                piece.rejected.append(_encoded(verdict.item, self.run.steps[step], verdict.reason))
                piece.faults += verdict.is_fault
                piece.reason = piece.reason or verdict.reason * verdict.is_fault
            else:
                piece.items.append(verdict)
        return piece

    def _fill(self, step: int, makers: Iterable[Callable[[], RowBatch]], tokens: int) -> StepResult:
        sizes, faults, reason = [], 0, ""
        for at, make in enumerate(makers):
            key = self._keys.piece(step, at)
            if (piece := batches.find(self.store, key, RowBatch)) is None:
                made = make()
                piece = made if batches.put(self.store, key, made) else batches.get(self.store, key, RowBatch)
            self.watch(self.run.steps[step], piece)
            sizes.append(len(piece.items))
            faults, reason = faults + piece.faults, reason or piece.reason
        return records.create_if_absent(self.store, self._keys.stage(step), StepResult(sizes, faults, reason, tokens))

    def _accept(self, plan: RoundPlan, stages: list[StepResult], missing: int | None) -> RoundResult:
        passed, pieces = sum(stages[-1].sizes), len(stages[-1].sizes)
        room = accepted = passed if missing is None else min(passed, missing)
        fruitful, used = 0, 0
        shapes: Shapes = {}
        rejected_shapes: Shapes = {}
        dimensions: dict[str, int] = {}
        for at in range(pieces):
            piece = batches.get(self.store, self._keys.piece(len(stages) - 1, at), RowBatch)
            taken, surplus = piece.items[:room], piece.items[room:]
            rejected = piece.rejected + [_encoded(item, SURPLUS, "The dataset was full.") for item in surplus]
            batches.put(self.store, self._keys.accepted(at), taken)
            batches.put(self.store, self._keys.rejected(at), rejected)
            room -= len(taken)
            fruitful += len({item.path[0] for item in piece.items})
            _widen(shapes, (item.cells for item in taken))
            _widen(rejected_shapes, (msgspec.json.decode(each, type=RejectedRow).cells for each in rejected))
            if taken:
                used, dimensions = taken[-1].path[0] + 1, {name: len(v) // 4 for name, v in taken[0].vectors.items()}
        tokens = sum(stage.tokens for stage in stages)
        outcome = RoundResult(
            plan.attempts, tokens, passed, fruitful, accepted, used, pieces, shapes, rejected_shapes, dimensions
        )
        return records.create_if_absent(self.store, self._keys.outcome, outcome)


def _encoded(item: RecipeRow, step: str, reason: str) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(RejectedRow(item.path[0], step, reason, item.cells)))


def _widen(shapes: Shapes, rows: Iterator[Cells]) -> None:
    for cells in rows:
        for name, value in cells.items():
            shapes[name] = join(shapes.get(name, "null"), shape_of(value))
