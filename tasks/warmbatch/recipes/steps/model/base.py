"""What the steps that ask a model share: each makes one job of a round's rows, and reads its answers back."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from warmbatch.formats.row import Row
from warmbatch.formats.table.encoder_requests import is_template
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.formats.table.templates import Template
from warmbatch.jobs.options import Count, InputOptions, Text, ThinkingOptions, check_options
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.recipes.state.batches import Cells, RecipeRow, Rejection
from warmbatch.recipes.state.seeds import seed_of
from warmbatch.recipes.state.step_jobs import StepModel, finished_job
from warmbatch.recipes.steps.base import BatchProcessor, BuildContext, RecipeStep, StepOptions, StepOutput, StepRun
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.fields import ONE_OR_LIST
from warmbatch.storage.sorter import disk_index
from warmbatch.validation.yaml_file import at
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import as_key, spelling
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Choice, Failure

AnswerLookup = Callable[[int], list[Answer] | Failure]  # It is given a row's index in the job.


class TextModelOptions(StepOptions, ThinkingOptions):
    """The keys that `generate` and `judge` both have."""

    model: Text | None = None
    revision: Text | None = None
    max_tokens: Count | None = None
    image: Annotated[list[Text], ONE_OR_LIST] = Field(default_factory=list)

    def step_model(self, context: BuildContext) -> StepModel:
        name = self.model or context.default_model
        if not name:
            raise Refused("This step has no model; add `model` to it, or at the top of the recipe.")
        default_revision = context.default_revision if name == context.default_model else None
        return StepModel(name, self.revision or default_revision, "generate")


class EncoderModelOptions(StepOptions):
    """The keys that `embed`, `rerank` and `classify` all have. The recipe's own model generates, so is no default."""

    model: Text
    revision: Text | None = None
    truncate: bool = False


class ModelStep(RecipeStep):
    model: StepModel

    def request(self, row: RecipeRow, seed: int) -> Request:
        """Return what to ask the model about the row. Raising `BadRequest` rejects the row."""
        raise NotImplementedError

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        """Return what becomes of the row, given the model's answer."""
        raise NotImplementedError

    def apply_answers(self, row: RecipeRow, answers: list[Answer]) -> StepOutput:
        """Return what becomes of the row, given all its answers. Only a text that was split has several."""
        (answer,) = answers
        return self.apply_answer(row, answer)

    @contextmanager
    def processor(self, step_run: StepRun) -> Iterator[BatchProcessor]:
        def job_rows() -> Iterator[Row]:
            for index, row in enumerate(step_run.input_rows()):
                seed = seed_of(step_run.run.context.seed, step_run.step, row.path)
                yield job_row(index, ".".join(map(str, row.path)), partial(self.request, row, seed))

        def process_batch(first_index: int, rows: list[RecipeRow]) -> StepOutput:
            for index, row in enumerate(rows, first_index):
                answers = answer_at(index)
                if isinstance(answers, Failure):
                    yield Rejection(row, answers.message)
                else:
                    yield from self.apply_answers(row, answers)

        with self._job_answers(step_run, step_run.name, job_rows) as answer_at:
            yield process_batch

    @contextmanager
    def _job_answers(self, step_run: StepRun, name: str, rows: Callable[[], Iterable[Row]]) -> Iterator[AnswerLookup]:
        """Give the answers of the run's job with this name. Raise `WaitingForJob` until it has completed."""
        job = finished_job(step_run.store, step_run.run, name, self.model, rows)
        with disk_index() as by_index:
            for row, result, _ in chain.from_iterable(RetryChain(step_run.store, job).by_shard()):
                if isinstance(result, Failure):
                    by_index.add(row.index.to_bytes(8), pickle.dumps(result))
                else:
                    step_run.tokens += result.prompt_tokens + result.completion_tokens
                    by_index.add(row.index.to_bytes(8), pickle.dumps(result.answers))
            yield lambda index: pickle.loads(by_index.get(index.to_bytes(8)) or b"")


def job_row(index: int, custom_id: str, make_request: Callable[[], Request]) -> Row:
    """Return a row for a step's job. It has failed already if its request cannot be made."""
    try:
        return Row(index, index + 1, custom_id, make_request())
    except BadRequest as error:
        return Row(index, index + 1, custom_id, failure=Failure(error.code, str(error), error.param))


def check_complete(choice: Choice, *, may_be_cut_off: bool = False) -> None:
    if choice.finish_reason != "stop" and not may_be_cut_off:
        raise BadRequest("The answer was cut off; raise `max_tokens`.")
    if not choice.text.strip():
        raise BadRequest("The answer is empty.")


def template_variables(
    columns: ColumnSchema, images: list[str] | None = None, **templates: str | None
) -> Callable[[Cells], Cells]:
    """Check the templates, which are named by their keys, and return a function that gives their variables.

    It gives the cells of the columns of images too.
    """
    given = {key: text for key, text in templates.items() if text is not None}
    for key, text in given.items():
        with at(key):
            columns.template(text, key)
    variables = columns.variables((Template(text, key) for key, text in given.items()), "")
    with at("image"):
        image_cells = columns.image_cells(images or [])
    return lambda cells: variables(cells) | image_cells(cells)


def text_variables(columns: ColumnSchema, **texts: str) -> Callable[[Cells], Cells]:
    """Check an encoder's texts, each a column, a field or a template, and return a function that gives their cells."""
    templates = {key: text for key, text in texts.items() if is_template(text)}
    of_templates = template_variables(columns, images=None, **templates)
    fields = {}
    for key, text in texts.items():
        if not is_template(text):
            with at(key):
                fields[text] = columns.field(text, f"`{key}`")
    return lambda cells: of_templates(cells) | {name: field.value_in(cells) for name, field in fields.items()}


def cut_to_fit(request: Request) -> Request:
    """Return an encoder's request, which now loses its end if it is too long."""
    return replace(request, encoding=replace(request.encoding, truncate_prompt_tokens=-1))


def request_builder(max_tokens: int | None = None, **options: Any) -> RequestBuilder:
    """Return the builder of a step's requests. A step takes a table's options, by a table's rules."""
    with at(), spelling(as_key):
        spec = check_options(InputOptions, options).prompt_spec()
        assert spec
        if max_tokens:
            spec = replace(spec, body=spec.body | {"max_tokens": max_tokens})
        return RequestBuilder(spec)
