"""The keys of a recipe's file. Those of each step are in the step's module, and those of `sample` in `samplers`."""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, create_model, model_validator

from warmbatch.jobs.options import Count, Options, Text
from warmbatch.recipes.definition.samplers import SamplerSpec, Weight
from warmbatch.recipes.definition.step_types import STEP_TYPES
from warmbatch.recipes.state.names import Name
from warmbatch.recipes.state.records import DatasetFormat
from warmbatch.recipes.steps.base import StepOptions
from warmbatch.recipes.steps.fields import SourceTable, TableFile, short_for
from warmbatch.recipes.steps.messages import Conversation
from warmbatch.validation.yaml_file import Place


class _OneStep(Options):
    """An item of `steps`: a mapping with one key, which says what kind of step it is."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"should each have exactly one of {', '.join(STEP_TYPES)}")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind, value in self if value is not None)

    @property
    def options(self) -> Any:
        return getattr(self, self.kind)


if TYPE_CHECKING:  # A type checker cannot follow a class that is made at run time.
    StepSpec = _OneStep
else:
    _STEP_FIELDS = {kind: (step_type.options | None, None) for kind, step_type in STEP_TYPES.items()}
    StepSpec = create_model("StepSpec", __base__=_OneStep, **_STEP_FIELDS)


class RunLimits(Options):
    attempts: Count | None = None
    tokens: Count | None = None


def _check_split_name(name: str) -> str:
    if name == "all" or not re.fullmatch("[a-z0-9_]{1,40}", name):
        raise ValueError("should be a word such as train or test, and not `all`")
    return name


_SplitName = Annotated[str, AfterValidator(_check_split_name)]


class OutputSpec(Options):
    columns: Annotated[list[Text], Field(min_length=1)] | None = None
    messages: Conversation | None = None
    splits: Annotated[dict[_SplitName, Weight], Field(min_length=1)] = Field(default={"train": 1})
    split_by: Text | None = None
    format: DatasetFormat = "parquet"
    public: bool = False

    def split_at(self, point: float) -> str:
        """Return the split in which a number from 0 up to 1 falls."""
        left = point * math.fsum(self.splits.values())
        for name in sorted(self.splits):
            left -= self.splits[name]
            if left < 0:
                break
        return name


class Recipe(Options):
    name: Name
    source: Annotated[SourceTable, short_for("table")] | None = None
    sample: dict[Text, SamplerSpec] = Field(default_factory=dict)
    model: Text | None = None
    revision: Text | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = 0
    rows: Count | None = None
    limits: RunLimits = RunLimits()
    steps: Annotated[list[StepSpec], Field(min_length=1, max_length=200)]
    output: OutputSpec = OutputSpec()

    @property
    def reads_earlier_runs(self) -> bool:
        return any(isinstance(step.options, StepOptions) and step.options.reads_earlier_runs for step in self.steps)

    def tables(self) -> Iterator[tuple[Place, TableFile]]:
        """Yield each table that the recipe names, with its place in the file."""
        if self.source:
            yield ("source",), self.source
        for name, sampler in self.sample.items():
            if sampler.examples:
                yield ("sample", name, "examples"), sampler.examples
        for number, step in enumerate(self.steps):
            if isinstance(step.options, StepOptions):
                for place, table in step.options.tables():
                    yield ("steps", number, step.kind, *place), table
