"""`classify` has a model with a classification head label each row."""

from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import BuildContext, StepOutput
from warmbatch.recipes.steps.column_schema import UNKNOWN
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.recipes.steps.model.base import (
    EncoderModelOptions,
    ModelStep,
    cut_to_fit,
    request_builder,
    text_variables,
)
from warmbatch.validation.yaml_file import at
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer


class Classify(EncoderModelOptions):
    column: Jinja
    into: Text = "label"
    probabilities_into: Text = "probabilities"


class ClassifyStep(ModelStep):
    def __init__(self, options: Classify, context: BuildContext) -> None:
        self.model = StepModel(options.model, options.revision, "classify")
        self._options = options
        self._variables = text_variables(context.columns, column=options.column)
        self._requests = request_builder(classify=options.column)
        with at("into"):
            context.columns.add(options.into, "string")
        with at("probabilities_into"):
            context.columns.add(options.probabilities_into, UNKNOWN)  # Only the model knows its labels.

    def request(self, row: RecipeRow, seed: int) -> Request:
        request = self._requests.request(self._variables(row.cells), 0)
        return cut_to_fit(request) if self._options.truncate else request

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        options = self._options
        return [row.with_cells({options.into: answer.label, options.probabilities_into: answer.probabilities})]
