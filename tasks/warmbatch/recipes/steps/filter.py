"""`filter` keeps the rows for which an expression is true."""

from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOutput


class FilterStep(RecipeStep):
    def __init__(self, expression: str, context: BuildContext) -> None:
        self._holds = context.columns.expression(expression, "filter", is_condition=True)
        self._reason = f"It fails `{expression}`."

    def process_row(self, row: RecipeRow) -> StepOutput:
        return [row if self._holds(row.cells) else Rejection(row, self._reason)]
