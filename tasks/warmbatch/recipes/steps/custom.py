"""A user's own step, which is an installed entry point."""

from array import array
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

import msgspec

from warmbatch.errors import Reject
from warmbatch.recipes.definition.spec import Custom
from warmbatch.recipes.state.batches import Cells, RecipeRow, Rejection
from warmbatch.recipes.steps.base import RecipeStep, StepOutput
from warmbatch.recipes.steps.column_schema import UNKNOWN, ColumnSchema
from warmbatch_worker.errors import Refused, first_line

GROUP = "warmbatch.steps"


class CustomStep(RecipeStep):
    def __init__(self, spec: Custom, flow: ColumnSchema) -> None:
        installed = entry_points(group=GROUP)
        if spec.name not in installed.names:
            others = f", which has {', '.join(sorted(installed.names))}" * bool(installed)
            raise Refused(f"No step {spec.name!r} is installed; add it to the entry point group {GROUP}{others}.")
        try:
            self._step = installed[spec.name].load()(**spec.settings)
            reads, self._makes = (_names(self._step, part) for part in ("reads", "makes"))
        except Exception as error:
            raise Refused(f"The step {spec.name!r} cannot be set up: {_described(error)}") from None
        self._aliases = {name: flow.column(name, f"The step {spec.name!r}") for name in reads}
        self._vectors = {name: step.digest for name, step in flow.vectors.items() if name in self._aliases.values()}
        for name in self._makes:
            flow.add(name, UNKNOWN)
        flow.fan_out(None)

    def handle(self, item: RecipeRow) -> StepOutput:
        row = _copied(item.cells) | {name: array("f", item.vectors[at]).tolist() for name, at in self._vectors.items()}
        try:
            made = self._step(row | {name: row.get(column) for name, column in self._aliases.items()})
            rows = [self._checked(each) for each in ([made or {}] if isinstance(made, Mapping | None) else made)]
        except Reject as reason:
            return [Rejection(item, str(reason).encode(errors="replace").decode())]
        except Exception as error:  # It costs that row alone.
            return [Rejection(item, _described(error))]
        children = [item.with_cells(cells, place) for place, cells in enumerate(rows)]
        return children or [Rejection(item, "The step made no row of it.")]

    def _checked(self, made: Any) -> Cells:
        if not isinstance(made, Mapping) or set(made) != set(self._makes):
            raise TypeError(f"the step must return None, a dict with the keys of `makes`, {self._makes}, or a list")
        return _copied(dict(made))


def _names(step: Any, part: str) -> list[str]:
    names = getattr(step, part, [])
    if not callable(step) or not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError("it must give something callable, whose `reads` and `makes` are lists of names")
    return list(names)


def _copied(cells: Cells) -> Cells:
    return dict(msgspec.json.decode(msgspec.json.encode(cells)))


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error).encode(errors='replace').decode()}."
