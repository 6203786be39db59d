"""`embed` adds a vector of one column to each row."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.jobs.options import EmbeddingOptions, Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import BuildContext, StepOptions, StepOutput, StepRun
from warmbatch.recipes.steps.model_step import ModelStep, job_row, request_builder
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Failure
from warmbatch_worker.startup_cache import digest_of


class Embed(StepOptions, EmbeddingOptions):
    column: Text
    into: Text = "embedding"
    model: Text
    revision: Text | None = None
    truncate: bool = False


class EmbedStep(ModelStep):
    def __init__(self, options: Embed, context: BuildContext) -> None:
        self.model = StepModel(options.model, options.revision, "embed")
        self.into = options.into
        with at("column"):
            self.field = context.columns.field(options.column, "`embed`")
        self._name = options.column
        vector_options = options.model_dump(include=set(EmbeddingOptions.model_fields))
        self._truncating_requests = request_builder(embed=options.column, truncate=options.column, **vector_options)
        if options.truncate:
            self._requests = self._truncating_requests
        else:
            self._requests = request_builder(embed=options.column, **vector_options)
        self.digest = digest_of([self.model, self.field.path, vector_options])
        with at("into"):
            context.columns.add_vector(options.into, self.digest)

    def request(self, row: RecipeRow, seed: int) -> Request:
        return self._requests.request({self._name: self.field.value_in(row.cells)}, 0)

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        return [replace(row, vectors=row.vectors | {self.digest: answer.embedding or b""})]

    def embed_texts(self, step_run: StepRun, job_name: str, texts: Callable[[], Iterable[str]]) -> Iterator[bytes]:
        """Yield the vectors of other texts, for `dedupe` to compare with."""

        def job_rows() -> Iterator[Row]:
            for index, text in enumerate(texts()):
                yield job_row(index, str(index), partial(self._truncating_requests.request, {self._name: text}, 0))

        count = sum(1 for _ in texts())
        if not count:
            return
        # These tokens belong to no attempt, so they are counted on a copy and forgotten.
        with self._job_answers(copy(step_run), job_name, job_rows) as answer_at:
            for answer in map(answer_at, range(count)):
                if isinstance(answer, Failure):
                    raise Refused(f"A text to compare with cannot be embedded: {answer.message}")
                yield answer.embedding or b""
