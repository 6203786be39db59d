"""`compute` adds columns whose values are expressions."""

from typing import Annotated

from pydantic import Field

from warmbatch.formats.table.values.python_values import json_value
from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOutput
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.validation.yaml_file import at

Compute = Annotated[dict[Text, Jinja], Field(min_length=1)]


class ComputeStep(RecipeStep):
    def __init__(self, expressions: Compute, context: BuildContext) -> None:
        self._expressions = {}
        for name, text in expressions.items():
            with at(name):
                self._expressions[name] = context.columns.expression(text, name)
                context.columns.add(name, UNKNOWN)

    def process_row(self, row: RecipeRow) -> StepOutput:
        for name, value_for in self._expressions.items():
            row = row.with_cells({name: json_value(value_for(row.cells))})
        return [row]
