"""Takes one round from the source through the steps to its accepted rows. Whatever is stored is not done again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import msgspec

from warmbatch.formats.table.values.json_types import common_type, json_type_of
from warmbatch.recipes.definition.pipeline import Pipeline
from warmbatch.recipes.runs.source import draw_batches
from warmbatch.recipes.state import batches
from warmbatch.recipes.state.batches import Cells, RecipeRow, RejectedRow, Rejection, RowBatch
from warmbatch.recipes.state.records import Baseline, ColumnTypes, RoundPlan, RoundResult, Run, StepResult
from warmbatch.recipes.steps.base import BatchProcessor, RecipeStep, StepOutput, StepRun
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.storage import records
from warmbatch.storage.keys import RoundKeys
from warmbatch.storage.store.base import Store

SURPLUS = "surplus"  # It stands as the step that rejected a good row for which the dataset had no room.
_SOURCE_STEP = 0
_FLOAT_BYTES = 4

Watcher = Callable[[str, RowBatch], None]  # It is given a step's label and each batch as that step leaves it.


@dataclass(frozen=True, kw_only=True)
class RoundRunner:
    store: Store
    run: Run
    pipeline: Pipeline
    baseline: Baseline
    number: int
    watch: Watcher

    def finish(self, plan: RoundPlan, missing_rows: int | None) -> RoundResult:
        """Do the steps that are not done yet. Raise `WaitingForJob` at one whose job has not ended."""
        results = [self._stored_result(_SOURCE_STEP) or self._draw(plan)]
        for number, step in enumerate(self.pipeline.steps.values(), 1):
            results.append(self._stored_result(number) or self._apply(number, step, results[-1]))
        return self._accept(plan, results, missing_rows)

    @property
    def _keys(self) -> RoundKeys:
        return self.run.keys.round(self.number)

    def _stored_result(self, step: int) -> StepResult | None:
        return records.read(self.store, self._keys.step_result(step), StepResult)

    def _draw(self, plan: RoundPlan) -> StepResult:
        drawn = draw_batches(self.store, self.run, self.pipeline, plan, self.baseline.first_row)
        batch_builders = (partial(self._collect, _SOURCE_STEP, output, rejected_before=[]) for output in drawn)
        return self._store_batches(_SOURCE_STEP, batch_builders, tokens=0)

    def _apply(self, number: int, step: RecipeStep, before: StepResult) -> StepResult:
        step_run = StepRun(
            store=self.store,
            run=self.run,
            baseline=self.baseline,
            round=self.number,
            step=number,
            batch_count=len(before.batch_sizes),
        )
        first_indexes = [0, *accumulate(before.batch_sizes)]

        def build(process: BatchProcessor, batch_number: int) -> RowBatch:
            batch = step_run.input_batch(batch_number)
            return self._collect(number, process(first_indexes[batch_number], batch.rows), batch.rejected)

        if not any(before.batch_sizes):
            step = RecipeStep()  # Without rows no job is needed, and the rejected ones are only passed on.
        with step.processor(step_run) as process:
            batch_builders = (partial(build, process, batch_number) for batch_number in range(step_run.batch_count))
            return self._store_batches(number, batch_builders, tokens=step_run.tokens)

    def _collect(self, step: int, output: StepOutput, rejected_before: list[msgspec.Raw]) -> RowBatch:
        batch = RowBatch(rows=[], rejected=rejected_before, rejected_count=0, first_reason="")
        for each in output:
            if not isinstance(each, Rejection):
                batch.rows.append(each)
                continue
            batch.rejected.append(_encode_rejected(each.row, self.run.steps[step], each.reason))
            if each.is_counted:
                batch.rejected_count += 1
                batch.first_reason = batch.first_reason or each.reason
        return batch

    def _store_batches(self, step: int, batch_builders: Iterable[Callable[[], RowBatch]], *, tokens: int) -> StepResult:
        """Make and store each of a step's batches that is not stored yet, and then the step's result."""
        sizes = []
        rejected_count = 0
        first_reason = ""
        for batch_number, build in enumerate(batch_builders):
            key = self._keys.batch(step, batch_number)
            batch = batches.read(self.store, key, RowBatch)
            if batch is None:
                batch = build()
                if not batches.write(self.store, key, batch):
                    batch = batches.require(self.store, key, RowBatch)
            self.watch(self.run.steps[step], batch)
            sizes.append(len(batch.rows))
            rejected_count += batch.rejected_count
            first_reason = first_reason or batch.first_reason
        result = StepResult(batch_sizes=sizes, rejected_count=rejected_count, first_reason=first_reason, tokens=tokens)
        return records.create_if_absent(self.store, self._keys.step_result(step), result)

    def _accept(self, plan: RoundPlan, results: list[StepResult], missing_rows: int | None) -> RoundResult:
        """Store the rows for which the dataset has room as accepted, and all others as rejected."""
        last_step = len(results) - 1
        sizes = results[last_step].batch_sizes
        passed = sum(sizes)
        accepted = passed if missing_rows is None else min(passed, missing_rows)
        room = accepted
        passed_attempts = 0
        used_attempts = 0
        column_types: ColumnTypes = {}
        rejected_column_types: ColumnTypes = {}
        dimensions: dict[str, int] = {}
        for batch_number in range(len(sizes)):
            batch = batches.require(self.store, self._keys.batch(last_step, batch_number), RowBatch)
            taken = batch.rows[:room]
            surplus = [_encode_rejected(row, SURPLUS, "The dataset was full.") for row in batch.rows[room:]]
            rejected = batch.rejected + surplus
            batches.write(self.store, self._keys.accepted(batch_number), taken)
            batches.write(self.store, self._keys.rejected(batch_number), rejected)
            room -= len(taken)
            passed_attempts += len({row.attempt for row in batch.rows})
            _widen(column_types, (row.cells for row in taken))
            _widen(rejected_column_types, (msgspec.json.decode(raw, type=RejectedRow).cells for raw in rejected))
            if taken:
                used_attempts = taken[-1].attempt + 1
                dimensions = {digest: len(vector) // _FLOAT_BYTES for digest, vector in taken[0].vectors.items()}
        result = RoundResult(
            attempts=plan.attempts,
            tokens=sum(each.tokens for each in results),
            passed=passed,
            passed_attempts=passed_attempts,
            accepted=accepted,
            used_attempts=used_attempts,
            batches=len(sizes),
            column_types=column_types,
            rejected_column_types=rejected_column_types,
            dimensions=dimensions,
        )
        return records.create_if_absent(self.store, self._keys.result, result)


def _encode_rejected(row: RecipeRow, step: str, reason: str) -> msgspec.Raw:
    rejected = RejectedRow(attempt=row.attempt, step=step, reason=reason, cells=row.cells)
    return msgspec.Raw(msgspec.json.encode(rejected))


def _widen(column_types: ColumnTypes, rows: Iterable[Cells]) -> None:
    """Widen each column's type until it also fits these rows."""
    for cells in rows:
        for name, value in cells.items():
            column_types[name] = common_type(column_types.get(name, UNKNOWN), json_type_of(value))
