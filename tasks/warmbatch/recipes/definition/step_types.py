"""The steps that a recipe can have, by their key in its file. A new step needs one line here."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from warmbatch.recipes.steps.base import BuildContext, RecipeStep
from warmbatch.recipes.steps.best import Best, BestStep
from warmbatch.recipes.steps.compute import Compute, ComputeStep
from warmbatch.recipes.steps.custom import Custom, CustomStep
from warmbatch.recipes.steps.dedupe.step import Dedupe, DedupeStep
from warmbatch.recipes.steps.explode import Explode, ExplodeStep
from warmbatch.recipes.steps.fields import Jinja, short_for
from warmbatch.recipes.steps.filter import FilterStep
from warmbatch.recipes.steps.model.classify import Classify, ClassifyStep
from warmbatch.recipes.steps.model.embed import Embed, EmbedStep
from warmbatch.recipes.steps.model.generate import Generate, GenerateStep
from warmbatch.recipes.steps.model.judge import Judge, JudgeStep
from warmbatch.recipes.steps.model.rerank import Rerank, RerankStep
from warmbatch.recipes.steps.vote import Vote, VoteStep


class StepType(NamedTuple):
    options: Any  # The type as which pydantic validates the key's value.
    build: Callable[[Any, BuildContext], RecipeStep]


STEP_TYPES = {
    "generate": StepType(Generate, GenerateStep),
    "judge": StepType(Judge, JudgeStep),
    "filter": StepType(Jinja, FilterStep),
    "compute": StepType(Compute, ComputeStep),
    "explode": StepType(Annotated[Explode, short_for("column")], ExplodeStep),
    "best": StepType(Annotated[Best, short_for("by")], BestStep),
    "vote": StepType(Annotated[Vote, short_for("by")], VoteStep),
    "embed": StepType(Embed, EmbedStep),
    "rerank": StepType(Rerank, RerankStep),
    "classify": StepType(Classify, ClassifyStep),
    "dedupe": StepType(Annotated[Dedupe, short_for("column")], DedupeStep),
    "custom": StepType(Annotated[Custom, short_for("name")], CustomStep),
}
