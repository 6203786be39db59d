"""The steps that need nothing but the rows: `filter`, `explode`, `best`, and the layout as messages."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from warmbatch.recipes.definition.spec import Best, Explode, Messages
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.steps.base import Process, RecipeStep, StepOutput, StepRun
from warmbatch.recipes.steps.column_schema import UNKNOWN, ColumnSchema
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest, Refused


class FilterStep(RecipeStep):
    def __init__(self, text: str, flow: ColumnSchema) -> None:
        self._holds, self._reason = flow.expression(text, "filter", is_condition=True), f"It fails `{text}`."

    def handle(self, item: RecipeRow) -> StepOutput:
        return [item if self._holds(item.cells) else Rejection(item, self._reason)]


class ExplodeStep(RecipeStep):
    def __init__(self, spec: Explode, flow: ColumnSchema) -> None:
        self._name, self._field = spec.column, flow.field(spec.column, "`explode`")
        path, shape = self._field
        if not isinstance(shape, list) and shape not in (UNKNOWN, "json"):
            raise Refused(f"{spec.column!r} is not a list; make it one with a `json_schema` of the type array.")
        self._gone = path[0] if len(path) == 1 else None
        if self._gone in flow.compared:
            raise Refused(f"An earlier `dedupe` compares {spec.column!r}, which this replaces; put `explode` first.")
        flow.shapes.pop(self._gone or "", None)
        self._into = spec.into or path[-1]
        with at("into"):
            flow.add(self._into, shape[0] if isinstance(shape, list) else UNKNOWN)
        flow.fan_out(None)

    def handle(self, item: RecipeRow) -> StepOutput:
        if not isinstance(values := self._field.of(item.cells), list) or not values:
            raise BadRequest(f"`{self._name}` is {'empty' if isinstance(values, list) else 'not a list'}.")
        rest = RecipeRow(item.path, item.origin, {k: v for k, v in item.cells.items() if k != self._gone}, item.vectors)
        return (rest.with_cells({self._into: value}, place) for place, value in enumerate(values))


class BestStep(RecipeStep):
    def __init__(self, spec: Best, flow: ColumnSchema) -> None:
        if not flow.groups:
            raise Refused("`best` chooses among samples; give an earlier `generate` several, as in `samples: 4`.")
        self._depth, flow.most = flow.groups.pop()
        with at("by"):
            self._score, self._sign = flow.expression(spec.by, "by"), 1 if spec.lowest else -1
        with at("pairs"):
            self._pairs = flow.field(spec.pairs, "`pairs`") if spec.pairs else None
            for name in ("chosen", "rejected") if self._pairs else ():
                flow.add(name, self._pairs and self._pairs.shape)

    @contextmanager
    def prepared(self, work: StepRun) -> Iterator[Process]:
        def process(_: int, rows: list[RecipeRow]) -> StepOutput:
            for _path, group in groupby(rows, lambda item: item.path[: self._depth]):
                scored = []
                for item in group:
                    try:
                        scored.append((self._sign * _number(self._score(item.cells)), item))
                    except BadRequest as error:
                        yield Rejection(item, str(error))
                if scored:
                    yield from self._choose(sorted(scored, key=lambda pair: pair[0]))

        yield process

    def _choose(self, ranked: list[tuple[float, RecipeRow]]) -> StepOutput:
        (top, best), *rest = ranked
        losers = [item for _, item in rest]
        if not self._pairs:
            yield best
        else:
            chosen = self._pairs.of(best.cells)
            worse = [item for score, item in rest if score != top and self._pairs.of(item.cells) != chosen]
            if worse:
                losers = [item for item in losers if item is not worse[-1]]
                yield best.with_cells({"chosen": chosen, "rejected": self._pairs.of(worse[-1].cells)})
            else:
                yield Rejection(best, "No other sample is both different and worse, so there is no pair.")
        yield from (Rejection(item, "Another sample was chosen.", is_fault=False) for item in losers)


class MessagesStep(RecipeStep):
    def __init__(self, spec: Messages, flow: ColumnSchema) -> None:
        self._turns = {}
        for role, text in spec:
            with at(role):
                if text is not None:
                    self._turns[role] = flow.template(text, role)
        flow.add("messages", [{"role": "string", "content": "string"}])

    def handle(self, item: RecipeRow) -> StepOutput:
        turns = [{"role": role, "content": render(item.cells)} for role, render in self._turns.items()]
        return [item.with_cells({"messages": turns})]


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or (isinstance(value, float) and math.isnan(value)):
        raise BadRequest("`by` is not a number for it; for text, write `| float` or `| length`.")
    return value
