"""`judge` has a model score each row with a whole number."""

from typing import Annotated

from pydantic import Field

from warmbatch.formats.table.templates import Template
from warmbatch.jobs.options import Text
from warmbatch.recipes.state.batches import RecipeRow, Rejection
from warmbatch.recipes.steps.base import BuildContext, StepOutput
from warmbatch.recipes.steps.fields import Jinja
from warmbatch.recipes.steps.model.base import (
    ModelStep,
    TextModelOptions,
    check_complete,
    request_builder,
    template_variables,
)
from warmbatch.validation.yaml_file import ConfigError, at
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer

_SCORE_TOKENS = 16
_THINKING_TOKENS = 2048


class Judge(TextModelOptions):
    column: Text = "score"
    rubric: Jinja
    prompt: Jinja | None = None
    scale: Annotated[list[Annotated[int, Field(ge=-1000, le=1000)]], Field(min_length=2, max_length=2)] = Field([1, 5])


class JudgeStep(ModelStep):
    def __init__(self, options: Judge, context: BuildContext) -> None:
        self.model = options.step_model(context)
        self._column = options.column
        low, high = options.scale
        if not 0 < high - low <= 100:
            raise ConfigError("`scale` should be the lowest and the highest score, at most 100 apart.", "scale")
        self._variables = template_variables(
            context.columns, options.image, rubric=options.rubric, prompt=options.prompt
        )
        if not options.image and not any(Template(text, "").names for text in (options.rubric, options.prompt or "")):
            raise Refused('The judge sees nothing of the row; add a `prompt` such as "{{ answer }}".')
        instruction = f"{options.rubric}\n\nAnswer with only a whole number from {low} to {high}."
        thinks = bool(options.thinking or options.thinking_budget)
        thinking_tokens = (options.thinking_budget or _THINKING_TOKENS) if thinks else 0
        self._requests = request_builder(
            system=instruction if options.prompt else None,
            prompt=options.prompt or instruction,
            image=options.image,
            choice=[str(score) for score in range(low, high + 1)],
            max_tokens=options.max_tokens or _SCORE_TOKENS + thinking_tokens,
            thinking=thinks if options.thinking is None else options.thinking,
            thinking_budget=options.thinking_budget,
        )
        with at("column"):
            context.columns.add(options.column, "integer")

    def request(self, row: RecipeRow, seed: int) -> Request:
        return self._requests.request(self._variables(row.cells), seed)

    def apply_answer(self, row: RecipeRow, answer: Answer) -> StepOutput:
        try:
            check_complete(answer.choices[0])
            return [row.with_cells({self._column: int(answer.choices[0].text)})]
        except (BadRequest, ValueError) as error:
            return [Rejection(row, str(error))]
