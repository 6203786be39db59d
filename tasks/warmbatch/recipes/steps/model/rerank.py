"""`rerank` has a cross-encoder score how well each row's document answers its query."""

from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import BuildContext, StepOutput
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


class Rerank(EncoderModelOptions):
    query: Jinja
    document: Jinja
    into: Text = "score"


class RerankStep(ModelStep):
    def __init__(self, options: Rerank, context: BuildContext) -> None:
        self.model = StepModel(options.model, options.revision, "rerank")
        self._into = options.into
        self._truncates = options.truncate
        self._variables = text_variables(context.columns, query=options.query, document=options.document)
        self._requests = request_builder(rerank=(options.query, options.document))
        with at("into"):
            context.columns.add(options.into, "number")

    def request(self, row: RecipeRow, seed: int) -> Request:
        request = self._requests.request(self._variables(row.cells), 0)
        return cut_to_fit(request) if self._truncates else request

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        return [row.with_cells({self._into: answer.score})]
