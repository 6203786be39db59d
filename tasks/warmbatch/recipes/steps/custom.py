"""`custom` runs a user's own step, which is an installed entry point."""

from array import array
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

import msgspec
from pydantic import Field

from warmbatch.errors import Reject
from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import Cells, RecipeRow, Rejection
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOptions, StepOutput
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch_worker.errors import Refused, first_line

GROUP = "warmbatch.steps"


class Custom(StepOptions):
    name: Text
    settings: dict[str, Any] = Field(default_factory=dict)


class CustomStep(RecipeStep):
    def __init__(self, options: Custom, context: BuildContext) -> None:
        installed = entry_points(group=GROUP)
        if options.name not in installed.names:
            others = f", which has {', '.join(sorted(installed.names))}" if installed else ""
            raise Refused(f"No step {options.name!r} is installed; add it to the entry point group {GROUP}{others}.")
        try:
            self._step = installed[options.name].load()(**options.settings)
            reads = _declared_names(self._step, "reads")
            self._makes = _declared_names(self._step, "makes")
        except Exception as error:
            raise Refused(f"The step {options.name!r} cannot be set up: {_describe(error)}") from None
        columns = context.columns
        self._aliases = {name: columns.column(name, f"The step {options.name!r}") for name in reads}
        self._vector_digests = {
            name: digest for name, digest in columns.vector_digests.items() if name in self._aliases.values()
        }
        for name in self._makes:
            columns.add(name, UNKNOWN)
        context.fan_out.add_unknown()

    def process_row(self, row: RecipeRow) -> StepOutput:
        cells = _deep_copy(row.cells)
        for name, digest in self._vector_digests.items():
            cells[name] = array("f", row.vectors[digest]).tolist()
        try:
            returned = self._step(cells | {name: cells.get(column) for name, column in self._aliases.items()})
            if returned is None or isinstance(returned, Mapping):
                returned = [returned or {}]
            new_cells = [self._checked(each) for each in returned]
        except Reject as reason:
            return [Rejection(row, str(reason).encode(errors="replace").decode())]
        except Exception as error:  # A mistake in the user's code costs that row alone.
            return [Rejection(row, _describe(error))]
        if not new_cells:
            return [Rejection(row, "The step made no row of it.")]
        return [row.with_cells(each, position=position) for position, each in enumerate(new_cells)]

    def _checked(self, returned: Any) -> Cells:
        if not isinstance(returned, Mapping) or set(returned) != set(self._makes):
            raise TypeError(f"the step must return None, a dict with the keys of `makes`, {self._makes}, or a list")
        return _deep_copy(dict(returned))


def _declared_names(step: Any, attribute: str) -> list[str]:
    names = getattr(step, attribute, [])
    if not callable(step) or not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise TypeError("it must give something callable, whose `reads` and `makes` are lists of names")
    return list(names)


def _deep_copy(cells: Cells) -> Cells:
    """Copy the cells through JSON, which also fails on a value that could not be stored."""
    return dict(msgspec.json.decode(msgspec.json.encode(cells)))


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error).encode(errors='replace').decode()}."
