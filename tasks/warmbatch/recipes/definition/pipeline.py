"""Builds a recipe's steps, which checks each against the columns that the source and the steps before it make."""

from dataclasses import dataclass

from warmbatch.recipes.definition import spec
from warmbatch.recipes.definition.quota import Quota
from warmbatch.recipes.runs.source import add_samplers
from warmbatch.recipes.state.records import Shapes, StoredTable
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import RecipeStep
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.custom import CustomStep
from warmbatch.recipes.steps.dedupe import DedupeStep
from warmbatch.recipes.steps.model_steps import EmbedStep, GenerateStep, JudgeStep
from warmbatch.recipes.steps.row_steps import BestStep, ExplodeStep, FilterStep, MessagesStep
from warmbatch.validation.yaml_file import ConfigError, at


@dataclass(frozen=True)
class Pipeline:
    steps: dict[str, RecipeStep]  # By label.
    flow: ColumnSchema
    columns: Shapes  # The dataset's.
    quota: Quota

    @property
    def models(self) -> list[StepModel]:
        return list(dict.fromkeys(step.model for step in self.steps.values() if step.model))


def build_pipeline(recipe: spec.Recipe, occasion: RunContext, tables: dict[str, StoredTable]) -> Pipeline:
    """Without the tables, it checks all that it can."""
    if not recipe.source and not (recipe.sample and recipe.rows):
        raise ConfigError("A recipe needs a `source`, or `sample` and `rows`; add them.")
    source = tables.get(recipe.source.table) if recipe.source else StoredTable("", {}, [])
    flow, steps = ColumnSchema(occasion, source.shapes if source else None), {}
    add_samplers(recipe, flow, tables)
    for number, step in enumerate(recipe.steps):
        with at("steps", number, step.kind):
            steps[f"{number + 1}. {step.kind}"] = _step(step, recipe, flow, tables)
    if recipe.output.messages:
        with at("output", "messages"):
            steps["messages"] = MessagesStep(recipe.output.messages, flow)
    names = []
    for number, name in enumerate(recipe.output.columns or flow.shapes):
        with at("output", "columns", number):
            names.append(flow.column(name, "`columns`"))
    if (key := recipe.output.split_by) and (key not in flow.shapes or key in flow.vectors) and source is not None:
        raise ConfigError(
            f"`split_by` must be one of {', '.join(flow.shapes)}, but no embedding.", "output", "split_by"
        )
    names += ["messages"] * bool(recipe.output.messages)
    limits, size = recipe.limits, source.rows if source else 0
    quota = Quota(recipe.rows, size, limits.attempts, limits.tokens, flow.most, flow.is_bounded, flow.widest)
    return Pipeline(steps, flow, {name: flow.shapes.get(name) for name in names}, quota)


def _step(step: spec.StepSpec, recipe: spec.Recipe, flow: ColumnSchema, tables: dict[str, StoredTable]) -> RecipeStep:
    match getattr(step, step.kind):
        case spec.Generate() as given:
            return GenerateStep(given, recipe, flow)
        case spec.Judge() as given:
            return JudgeStep(given, recipe, flow)
        case spec.Embed() as given:
            return EmbedStep(given, flow)
        case spec.Explode() as given:
            return ExplodeStep(given, flow)
        case spec.Best() as given:
            return BestStep(given, flow)
        case spec.Dedupe() as given:
            return DedupeStep(given, flow, tables)
        case spec.Custom() as given:
            return CustomStep(given, flow)
        case text:
            return FilterStep(text, flow)
