"""The steps that ask a model: `generate`, `judge` and `embed`."""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

from msgspec.structs import replace

from warmbatch.formats.row import Row
from warmbatch.formats.table.requests import RequestBuilder
from warmbatch.formats.table.templates import Template
from warmbatch.formats.table.values.json_types import Shape, shape_of_schema
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.recipes.definition.spec import Embed, Generate, Judge, Recipe
from warmbatch.recipes.runs.source import seed_of
from warmbatch.recipes.state.batches import Cells, RecipeRow, Rejection
from warmbatch.recipes.state.records import Shapes
from warmbatch.recipes.state.step_jobs import StepModel, finished_job
from warmbatch.recipes.steps.base import Process, RecipeStep, StepOutput, StepRun
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.storage.sorter import disk_index
from warmbatch.validation.json_text import parse_json
from warmbatch.validation.yaml_file import ConfigError, at
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Choice, Failure, RequestResult
from warmbatch_worker.startup_cache import digest_of

_SCORE_TOKENS = 16
_THOUGHT_TOKENS = 2048

Answers = Callable[[int], Answer | Failure]  # By a row's index.


class _AskingStep(RecipeStep):
    model: StepModel

    def request(self, item: RecipeRow, seed: int) -> Request:
        raise NotImplementedError

    def take(self, item: RecipeRow, answer: Answer) -> StepOutput:
        raise NotImplementedError

    @contextmanager
    def prepared(self, work: StepRun) -> Iterator[Process]:
        def rows() -> Iterator[Row]:
            for index, item in enumerate(work.items()):
                seed = seed_of(work.run.occasion.seed, work.step, item.path)
                yield _row(index, ".".join(map(str, item.path)), self.request, item, seed)

        def process(before: int, items: list[RecipeRow]) -> StepOutput:
            for index, item in enumerate(items, before):
                answer = answers(index)
                yield from [Rejection(item, answer.message)] if isinstance(answer, Failure) else self.take(item, answer)

        with self._answers(work, work.name, rows) as answers:
            yield process

    @contextmanager
    def _answers(self, work: StepRun, name: str, rows: Callable[[], Iterable[Row]]) -> Iterator[Answers]:
        job = finished_job(work.store, work.run, name, self.model, rows)
        with disk_index() as by_index:
            for row, result, _ in chain.from_iterable(RetryChain(work.store, job).by_shard()):
                work.tokens += _tokens(result)
                by_index.add(row.index.to_bytes(8), pickle.dumps(getattr(result, "answers", [result])[0]))
            yield lambda index: pickle.loads(by_index.get(index.to_bytes(8)) or b"")


class GenerateStep(_AskingStep):
    def __init__(self, spec: Generate, recipe: Recipe, flow: ColumnSchema) -> None:
        self.model, self._spec = _model_of(spec, recipe), spec
        self._scope = _scope(flow, prompt=spec.prompt, system=spec.system)
        self._asker = _asker(**{name: value for name, value in spec if name in InputOptions.model_fields})
        if spec.samples > 1 and not spec.temperature:
            raise ConfigError("At temperature 0 all samples would be the same; raise `temperature`.", "samples")
        shape: Shape = "string" if spec.json_schema is None else shape_of_schema(spec.json_schema)
        if not spec.column and not isinstance(shape, dict):
            raise Refused("`column` is missing; add it. Only a `json_schema` with properties names its own columns.")
        self._made: Shapes = {spec.column: shape} if spec.column else shape
        with at("column"):
            for name, each in self._made.items():
                flow.add(name, each)
        if spec.reasoning_column:
            with at("reasoning_column"):
                flow.add(spec.reasoning_column, "string")
        flow.fan_out(spec.samples)

    def request(self, item: RecipeRow, seed: int) -> Request:
        return replace(self._asker.request(self._scope(item.cells), seed), n=self._spec.samples)

    def take(self, item: RecipeRow, answer: Answer) -> StepOutput:
        spec = self._spec
        for place, choice in enumerate(answer.choices):
            text = {spec.column: choice.text.strip()} if spec.column and spec.json_schema is None else {}
            thought = {spec.reasoning_column: choice.reasoning} if spec.reasoning_column else {}
            try:
                _check_whole(choice)
                yield item.with_cells((text or self._parsed(choice.text)) | thought, place)
            except BadRequest as error:
                yield Rejection(item.with_cells(text | thought, place), str(error))

    def _parsed(self, text: str) -> Cells:
        value = parse_json(text)
        if self._spec.column:
            return {self._spec.column: value}
        return {name: value.get(name) if isinstance(value, dict) else None for name in self._made}


class JudgeStep(_AskingStep):
    def __init__(self, spec: Judge, recipe: Recipe, flow: ColumnSchema) -> None:
        self.model, self._column, (low, high) = _model_of(spec, recipe), spec.column, spec.scale
        if not 0 < high - low <= 100:
            raise ConfigError("`scale` should be the lowest and the highest score, at most 100 apart.", "scale")
        self._scope = _scope(flow, rubric=spec.rubric, prompt=spec.prompt)
        if not any(Template(text, "").names for text in (spec.rubric, spec.prompt or "")):
            raise Refused('The judge sees nothing of the row; add a `prompt` such as "{{ answer }}".')
        order = f"\n\nAnswer with only a whole number from {low} to {high}."
        thinks = bool(spec.thinking or spec.thinking_budget)
        self._asker = _asker(
            system=spec.rubric + order if spec.prompt else None,
            prompt=spec.prompt or spec.rubric + order,
            choice=[str(score) for score in range(low, high + 1)],
            max_tokens=spec.max_tokens or _SCORE_TOKENS + thinks * (spec.thinking_budget or _THOUGHT_TOKENS),
            thinking=thinks if spec.thinking is None else spec.thinking,
            thinking_budget=spec.thinking_budget,
        )
        with at("column"):
            flow.add(spec.column, "integer")

    def request(self, item: RecipeRow, seed: int) -> Request:
        return self._asker.request(self._scope(item.cells), seed)

    def take(self, item: RecipeRow, answer: Answer) -> StepOutput:
        try:
            _check_whole(answer.choices[0])
            return [item.with_cells({self._column: int(answer.choices[0].text)})]
        except (BadRequest, ValueError) as error:
            return [Rejection(item, str(error))]


class EmbedStep(_AskingStep):
    def __init__(self, spec: Embed, flow: ColumnSchema) -> None:
        self.model = StepModel(spec.model, spec.revision, "embed")
        with at("column"):
            self.field = flow.field(spec.column, "`embed`")
        wishes = spec.model_dump(include={"dimensions", "prompt_name", "prompt_prefix"})
        self._name = spec.column
        self._cutting = _asker(embed=spec.column, truncate=spec.column, **wishes)
        self._asker = self._cutting if spec.truncate else _asker(embed=spec.column, **wishes)
        self.digest = digest_of([self.model, self.field.path, wishes])
        with at("into"):
            flow.add(spec.into, None)
        flow.vectors[spec.into] = self

    def request(self, item: RecipeRow, seed: int) -> Request:
        return self._asker.request({self._name: self.field.of(item.cells)}, 0)

    def take(self, item: RecipeRow, answer: Answer) -> StepOutput:
        return [RecipeRow(item.path, item.origin, item.cells, item.vectors | {self.digest: answer.embedding or b""})]

    def vectors(self, work: StepRun, name: str, texts: Callable[[], Iterable[str]]) -> Iterator[bytes]:
        """Of texts from elsewhere, to compare with. Their tokens are no attempt's, and are not counted."""

        def rows() -> Iterator[Row]:
            for index, text in enumerate(texts()):
                yield _row(index, str(index), self._cutting.request, {self._name: text}, 0)

        if count := sum(1 for _ in texts()):
            with self._answers(copy(work), name, rows) as answers:
                for answer in map(answers, range(count)):
                    if isinstance(answer, Failure):
                        raise Refused(f"A text to compare with cannot be embedded: {answer.message}")
                    yield answer.embedding or b""


def _row(index: int, custom_id: str, request: Callable[[Any, int], Request], subject: Any, seed: int) -> Row:
    try:
        return Row(index, index + 1, custom_id, request(subject, seed))
    except BadRequest as error:
        return Row(index, index + 1, custom_id, failure=Failure(error.code, _in_keys(str(error)), error.param))


def _tokens(result: RequestResult) -> int:
    return 0 if isinstance(result, Failure) else result.prompt_tokens + result.completion_tokens


def _check_whole(choice: Choice) -> None:
    if choice.finish_reason != "stop":
        raise BadRequest("The answer was cut off; raise `max_tokens`.")
    if not choice.text.strip():
        raise BadRequest("The answer is empty.")


def _model_of(spec: Generate | Judge, recipe: Recipe) -> StepModel:
    if not (name := spec.model or recipe.model):
        raise Refused("This step has no model; add `model` to it, or at the top of the recipe.")
    return StepModel(name, spec.revision or (recipe.revision if name == recipe.model else None), "generate")


def _scope(flow: ColumnSchema, **templates: str | None) -> Callable[[Cells], Cells]:
    given = {key: text for key, text in templates.items() if text is not None}
    for key, text in given.items():
        with at(key):
            flow.template(text, key)
    return flow.scope((Template(text, key) for key, text in given.items()), "")


def _asker(max_tokens: int | None = None, **options: Any) -> RequestBuilder:
    """A step takes a table's options, by a table's rules."""
    try:
        question = check_options(InputOptions, options).question()
        assert question
        return RequestBuilder(
            replace(question, body=question.body | ({"max_tokens": max_tokens} if max_tokens else {}))
        )
    except Refused as error:
        message = _in_keys(str(error))
        raise ConfigError(message, *re.findall(r"`(\w+)`", message)[:1]) from None


def _in_keys(message: str) -> str:
    return re.sub(r"(?<!\S)--([a-z][a-z-]+)", lambda flag: f"`{flag[1].replace('-', '_')}`", message)
