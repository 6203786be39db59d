"""`best` keeps one of an earlier step's samples, and can pair it with the worst."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.steps.base import BatchProcessor, BuildContext, RecipeStep, StepOptions, StepOutput, StepRun
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest, Refused


class Best(StepOptions):
    by: Jinja
    lowest: bool = False
    pairs: Text | None = None


class BestStep(RecipeStep):
    def __init__(self, options: Best, context: BuildContext) -> None:
        if not context.fan_out.has_samples:
            raise Refused("`best` chooses among samples; give an earlier `generate` several, as in `samples: 4`.")
        self._shared_path_length = context.fan_out.collapse_samples()
        self._prefers_lowest = options.lowest
        with at("by"):
            self._by = context.columns.expression(options.by, "by")
        with at("pairs"):
            self._pairs = context.columns.field(options.pairs, "`pairs`") if options.pairs else None
            if self._pairs:
                context.columns.add("chosen", self._pairs.type)
                context.columns.add("rejected", self._pairs.type)

    @contextmanager
    def processor(self, step_run: StepRun) -> Iterator[BatchProcessor]:
        yield self._process_batch

    def _process_batch(self, first_index: int, rows: list[RecipeRow]) -> StepOutput:
        for _, samples in groupby(rows, lambda row: row.path[: self._shared_path_length]):
            scored = []
            for row in samples:
                try:
                    scored.append((self._score(row), row))
                except BadRequest as error:
                    yield Rejection(row, str(error))
            if scored:
                yield from self._choose(sorted(scored, key=lambda pair: pair[0], reverse=not self._prefers_lowest))

    def _score(self, row: RecipeRow) -> float:
        value = self._by(row.cells)
        if not isinstance(value, int | float) or (isinstance(value, float) and math.isnan(value)):
            raise BadRequest("`by` is not a number for it; for text, write `| float` or `| length`.")
        return value

    def _choose(self, best_first: list[tuple[float, RecipeRow]]) -> StepOutput:
        (best_score, best), *rest = best_first
        losers = [row for _, row in rest]
        if not self._pairs:
            yield best
        else:
            chosen = self._pairs.value_in(best.cells)
            worse = [row for score, row in rest if score != best_score and self._pairs.value_in(row.cells) != chosen]
            if worse:
                worst = worse[-1]
                losers = [row for row in losers if row is not worst]
                yield best.with_cells({"chosen": chosen, "rejected": self._pairs.value_in(worst.cells)})
            else:
                yield Rejection(best, "No other sample is both different and worse, so there is no pair.")
        for row in losers:
            yield Rejection(row, "Another sample was chosen.", is_counted=False)
