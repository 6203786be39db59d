"""The keys of a recipe's file; docs/reference/jobs/recipes.md describes them."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from warmbatch.jobs.options import Count, Encoding, Options, Text

NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,62}"  # It becomes a part of keys.


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


def _short_for(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _one_of(part: Options, rule: str, *names: str) -> None:
    if sum(getattr(part, name) is not None for name in names) != 1:
        raise ValueError(f"{rule} exactly one of {', '.join(names)}")


Name = Annotated[str, _matching(NAME, "should be up to 63 letters, digits, dots and dashes")]
_Listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Source = Annotated[str, Field(min_length=1)]  # Of a template or an expression.
_Weight = Annotated[float, Field(gt=0, le=1e15)]
_Values = Annotated[list[Any], Field(min_length=1)]


class TableFile(Options):
    table: Text
    encoding: Encoding | None = None
    backslash_escapes: bool = False


class TableColumn(TableFile):
    column: Text | None = None


class Sampler(Options):
    choice: _Values | None = None
    weights: list[_Weight] | None = None
    range: Annotated[list[Any], Field(min_length=2, max_length=2)] | None = None
    combinations: Annotated[dict[str, _Values], Field(min_length=1)] | None = None
    examples: Annotated[TableColumn, _short_for("table")] | None = None
    count: Annotated[int, Field(gt=0, le=10_000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _weighted(cls, given: Any) -> Any:
        if isinstance(given, list):
            return {"choice": given}
        if isinstance(given, dict) and isinstance(weighted := given.get("choice"), dict) and "weights" not in given:
            if odd := next((key for key in weighted if re.fullmatch(r"(?i)true|false|null|[-+]?\d*\.?\d+", key)), None):
                raise ValueError(f"would take the key {odd} as text; write `choice: [...]` and `weights: [...]`")
            return given | {"choice": list(weighted), "weights": list(weighted.values())}
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_of(self, "should have", "choice", "range", "combinations", "examples")
        if self.weights is not None and len(self.weights) != len(self.choice or ()):
            raise ValueError("should have one weight for each choice")
        if self.count and (self.range or self.combinations):
            raise ValueError("can have a count only with choice or examples")
        if (ends := self.range) and not (all(type(end) in (int, float) for end in ends) and ends[0] <= ends[1]):
            raise ValueError("should have two numbers as its range, the lower first")
        return self


class _Asking(Options):
    model: Text | None = None
    revision: Text | None = None
    max_tokens: Count | None = None
    thinking: bool | None = None
    thinking_budget: int | None = None


class Generate(_Asking):
    column: Text | None = None
    prompt: _Source
    system: _Source | None = None
    raw: bool = False
    samples: Annotated[int, Field(gt=0, le=128)] = 1
    reasoning_column: Text | None = None

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: Annotated[list[Text], _Listed] | None = None
    min_tokens: int | None = None
    json_schema: dict[str, Any] | None = None
    regex: _Source | None = None
    choice: list[Text] | None = None
    grammar: _Source | None = None


class Judge(_Asking):
    column: Text = "score"
    rubric: _Source
    prompt: _Source | None = None
    scale: Annotated[list[Annotated[int, Field(ge=-1000, le=1000)]], Field(min_length=2, max_length=2)] = Field([1, 5])


class Explode(Options):
    column: Text
    into: Text | None = None


class Best(Options):
    by: _Source
    lowest: bool = False
    pairs: Text | None = None


class Embed(Options):
    column: Text
    into: Text = "embedding"
    model: Text
    revision: Text | None = None
    dimensions: int | None = None
    prompt_name: Text | None = None
    prompt_prefix: str | None = None
    truncate: bool = False


class Dedupe(Options):
    column: Text
    method: Literal["exact", "minhash", "embedding"] = "exact"
    threshold: Annotated[float, Field(ge=0.5, le=1)] | None = None
    earlier_runs: bool = False
    against: Annotated[list[Annotated[TableColumn, _short_for("table")]], _Listed] = Field([])


class Custom(Options):
    name: Text
    settings: dict[str, Any] = Field(default_factory=dict)


class StepSpec(Options):
    generate: Generate | None = None
    judge: Judge | None = None
    filter: _Source | None = None
    explode: Annotated[Explode, _short_for("column")] | None = None
    best: Annotated[Best, _short_for("by")] | None = None
    embed: Embed | None = None
    dedupe: Annotated[Dedupe, _short_for("column")] | None = None
    custom: Annotated[Custom, _short_for("name")] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _one_of(self, "should each have", *type(self).model_fields)
        return self

    @property
    def kind(self) -> str:
        return next(name for name, value in self if value is not None)


class RunLimits(Options):
    attempts: Count | None = None
    tokens: Count | None = None


class Messages(Options):
    system: _Source | None = None
    user: _Source
    assistant: _Source


_Split = Annotated[str, _matching("(?!all$)[a-z0-9_]{1,40}", "should be a word such as train or test, and not `all`")]


class Output(Options):
    columns: Annotated[list[Text], Field(min_length=1)] | None = None
    messages: Messages | None = None
    splits: Annotated[dict[_Split, _Weight], Field(min_length=1)] = Field(default={"train": 1})
    split_by: Text | None = None

    def split_at(self, point: float) -> str:
        """The split that a number from 0 up to 1 falls in."""
        left = point * math.fsum(self.splits.values())
        for name in sorted(self.splits):
            if (left := left - self.splits[name]) < 0:
                break
        return name


class Recipe(Options):
    name: Name
    source: Annotated[TableFile, _short_for("table")] | None = None
    sample: dict[Text, Sampler] = Field(default_factory=dict)
    model: Text | None = None
    revision: Text | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    rows: Count | None = None
    limits: RunLimits = RunLimits()
    steps: Annotated[list[StepSpec], Field(min_length=1, max_length=200)]
    output: Output = Output()

    @property
    def looks_back(self) -> bool:
        return any(step.dedupe and step.dedupe.earlier_runs for step in self.steps)
