"""`embed` adds a vector to each row, or makes a row with a vector of each chunk of its text."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.formats.table.encoder_requests import is_template
from warmbatch.jobs.options import ChunkOptions, EmbeddingOptions, Text
from warmbatch.recipes.state.batches import RecipeRow
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import BuildContext, StepOutput, StepRun
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.recipes.steps.model.base import (
    EncoderModelOptions,
    ModelStep,
    cut_to_fit,
    job_row,
    request_builder,
    text_variables,
)
from warmbatch.validation.yaml_file import ConfigError, at
from warmbatch_worker.errors import Refused
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Failure
from warmbatch_worker.startup_cache import digest_of

_OTHER_TEXT = "against"  # What messages call a text that `dedupe` compares with.


class Embed(EncoderModelOptions, ChunkOptions, EmbeddingOptions):
    column: Jinja
    into: Text = "embedding"


class EmbedStep(ModelStep):
    def __init__(self, options: Embed, context: BuildContext) -> None:
        columns = context.columns
        self.model = StepModel(options.model, options.revision, "embed")
        self.into = options.into
        self._truncates = options.truncate
        self._variables = text_variables(columns, column=options.column)
        # The field that holds the very text that is embedded, if one does.
        self.field = None if is_template(options.column) else columns.field(options.column, "`embed`")
        vector_options = options.model_dump(include=set(EmbeddingOptions.model_fields))
        chunk_options = options.given(ChunkOptions.model_fields)
        self._requests = request_builder(embed=options.column, **vector_options, **chunk_options)
        self._other_requests = request_builder(embed=_OTHER_TEXT, **vector_options)
        if chunk_options:
            if options.truncate:
                raise ConfigError("`chunk_tokens` and `truncate` cannot be combined; leave one out.", "truncate")
            with at("chunk_tokens"):
                columns.add("chunk", "integer")
                columns.add("chunk_text", "string")
            context.fan_out.add_unknown()
            self.field = columns.field("chunk_text", "`embed`")
        self.digest = digest_of([self.model, self.field.path if self.field else options.column, vector_options])
        with at("into"):
            columns.add_vector(options.into, self.digest)

    def request(self, row: RecipeRow, seed: int) -> Request:
        request = self._requests.request(self._variables(row.cells), 0)
        return cut_to_fit(request) if self._truncates else request

    def apply_answers(self, row: RecipeRow, answers: list[Answer]) -> StepOutput:
        for number, answer in enumerate(answers):
            embedded = replace(row, vectors=row.vectors | {self.digest: answer.embedding or b""})
            if answer.chunk:
                embedded = embedded.with_cells({"chunk": number, "chunk_text": answer.chunk.text}, position=number)
            yield embedded

    def embed_texts(self, step_run: StepRun, job_name: str, texts: Callable[[], Iterable[str]]) -> Iterator[bytes]:
        """Yield the vectors of other texts, for `dedupe` to compare with."""

        def request(text: str) -> Request:
            return cut_to_fit(self._other_requests.request({_OTHER_TEXT: text}, 0))

        def job_rows() -> Iterator[Row]:
            for index, text in enumerate(texts()):
                yield job_row(index, str(index), partial(request, text))

        count = sum(1 for _ in texts())
        if not count:
            return
        # These tokens belong to no attempt, so they are counted on a copy and forgotten.
        with self._job_answers(copy(step_run), job_name, job_rows) as answer_at:
            for answers in map(answer_at, range(count)):
                if isinstance(answers, Failure):
                    raise Refused(f"A text to compare with cannot be embedded: {answers.message}")
                yield answers[0].embedding or b""
