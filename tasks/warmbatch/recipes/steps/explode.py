"""`explode` makes a row of each element of a list."""

from msgspec.structs import replace

from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.steps.base import BuildContext, RecipeStep, StepOptions, StepOutput
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest, Refused


class Explode(StepOptions):
    column: Text
    into: Text | None = None


class ExplodeStep(RecipeStep):
    def __init__(self, options: Explode, context: BuildContext) -> None:
        columns = context.columns
        self._name = options.column
        self._field = columns.field(options.column, "`explode`")
        path, list_type = self._field
        if not isinstance(list_type, list) and list_type not in (UNKNOWN, "json"):
            raise Refused(f"{options.column!r} is not a list; make it one with a `json_schema` of the type array.")
        # A list that is a whole column is replaced by its elements. One inside a column stays.
        self._replaced = self._field.column if len(path) == 1 else None
        if self._replaced in columns.compared:
            raise Refused(f"An earlier `dedupe` compares {options.column!r}, which this replaces; put `explode` first.")
        if self._replaced:
            columns.types.pop(self._replaced, None)
        self._into = options.into or path[-1]
        with at("into"):
            columns.add(self._into, list_type[0] if isinstance(list_type, list) else UNKNOWN)
        context.fan_out.add_unknown()

    def process_row(self, row: RecipeRow) -> StepOutput:
        values = self._field.value_in(row.cells)
        if not isinstance(values, list):
            raise BadRequest(f"`{self._name}` is not a list.")
        if not values:
            raise BadRequest(f"`{self._name}` is empty.")
        rest = replace(row, cells={name: cell for name, cell in row.cells.items() if name != self._replaced})
        return (rest.with_cells({self._into: value}, position=position) for position, value in enumerate(values))
