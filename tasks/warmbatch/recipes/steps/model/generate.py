"""`generate` adds a model's answer to each row, as text or as the columns of a JSON schema."""

from typing import Annotated

from msgspec.structs import replace
from pydantic import Field

from warmbatch.formats.table.values.json_types import json_type_of_schema
from warmbatch.jobs.options import MAX_SAMPLES, ConstraintOptions, InputOptions, SamplingOptions, Text
from warmbatch.recipes.state.batches import Cells, RecipeRow, Rejection
from warmbatch.recipes.state.records import ColumnTypes
from warmbatch.recipes.steps.base import BuildContext, StepOutput
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.recipes.steps.messages import Conversation, Message, conversation_builder
from warmbatch.recipes.steps.model.base import (
    ModelStep,
    TextModelOptions,
    check_complete,
    request_builder,
    template_variables,
)
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.yaml_file import ConfigError, at
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.request import Chat, Request
from warmbatch_worker.result import Answer


class Generate(TextModelOptions, ConstraintOptions, SamplingOptions):
    column: Text | None = None
    prompt: Jinja
    system: Jinja | None = None
    history: Conversation | None = None
    raw: bool = False
    samples: Annotated[int, Field(gt=0, le=MAX_SAMPLES)] = 1
    reasoning_column: Text | None = None
    cut_off_column: Text | None = None
    temperature: float = 1.0  # A dataset wants variety, where a table is greedy by default.


class GenerateStep(ModelStep):
    def __init__(self, options: Generate, context: BuildContext) -> None:
        self.model = options.step_model(context)
        self._options = options
        self._variables = template_variables(
            context.columns, options.image, prompt=options.prompt, system=options.system
        )
        self._requests = request_builder(**{key: value for key, value in options if key in InputOptions.model_fields})
        if options.samples > 1 and not options.temperature:
            raise ConfigError("At temperature 0 all samples would be the same; raise `temperature`.", "samples")
        if options.history and options.raw:
            raise ConfigError("`history` needs the chat template, which `raw` skips; leave one out.", "history")
        with at("history"):
            self._history = conversation_builder(options.history or [], context.columns)
        self._answer_columns = _answer_columns(options)
        with at("column"):
            for name, column_type in self._answer_columns.items():
                context.columns.add(name, column_type)
        if options.reasoning_column:
            with at("reasoning_column"):
                context.columns.add(options.reasoning_column, "string")
        if options.cut_off_column:
            with at("cut_off_column"):
                context.columns.add(options.cut_off_column, "boolean")
        context.fan_out.add_samples(options.samples)

    def request(self, row: RecipeRow, seed: int) -> Request:
        request = replace(self._requests.request(self._variables(row.cells), seed), n=self._options.samples)
        history = self._history(row.cells)
        return _with_history(request, history) if history else request

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        options = self._options
        for position, choice in enumerate(answer.choices):
            text = {options.column: choice.text.strip()} if options.column and options.json_schema is None else {}
            further: Cells = {options.reasoning_column: choice.reasoning} if options.reasoning_column else {}
            is_cut_off = choice.finish_reason != "stop"
            if options.cut_off_column:
                further[options.cut_off_column] = is_cut_off
            try:
                if options.cut_off_column and is_cut_off:
                    cells = text or dict.fromkeys(self._answer_columns)
                else:
                    check_complete(choice, may_be_cut_off=options.ignore_eos)  # Then it should end at the limit.
                    cells = text or self._parse(choice.text)
                yield row.with_cells(cells | further, position=position)
            except BadRequest as error:
                yield Rejection(row.with_cells(text | further, position=position), str(error))

    def _parse(self, text: str) -> Cells:
        value = parse_json(text)
        if self._options.column:
            return {self._options.column: value}
        return {name: value.get(name) if isinstance(value, dict) else None for name in self._answer_columns}


def _with_history(request: Request, history: list[Message]) -> Request:
    """Return the request with these messages between its system message and its prompt."""
    (chat,) = request.prompts
    assert isinstance(chat, Chat)
    *system, prompt = chat.messages
    if system and history[0]["role"] == "system":
        raise BadRequest("`history` has a system message already; remove that, or leave out `system`.")
    images = [replace(image, message=image.message + len(history)) for image in chat.images]
    chat = replace(chat, messages=[*system, *history, prompt], images=images, may_be_plain=False)
    return replace(request, prompts=[chat])


def _answer_columns(options: Generate) -> ColumnTypes:
    answer_type = "string" if options.json_schema is None else json_type_of_schema(options.json_schema)
    if options.column:
        return {options.column: answer_type}
    if not isinstance(answer_type, dict):
        raise Refused("`column` is missing; add it. Only a `json_schema` with properties names its own columns.")
    return answer_type
