"""Builds a recipe's steps, which checks each against the columns that the source and the steps before it make."""

from dataclasses import dataclass

from warmbatch.recipes.definition.quota import Quota
from warmbatch.recipes.definition.samplers import sampled_type
from warmbatch.recipes.definition.spec import OutputSpec, Recipe
from warmbatch.recipes.definition.step_types import STEP_TYPES
from warmbatch.recipes.state.records import ColumnTypes, Run, StoredTable
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.recipes.state.step_jobs import StepModel
from warmbatch.recipes.steps.base import BuildContext, RecipeStep
from warmbatch.recipes.steps.column_schema import ColumnSchema
from warmbatch.recipes.steps.messages import MessagesStep
from warmbatch.validation.yaml_file import ConfigError, at


@dataclass(frozen=True)
class Pipeline:
    """A recipe that is ready to run, with one date and seed, on one version of its tables."""

    recipe: Recipe
    context: RunContext
    tables: dict[str, StoredTable]
    steps: dict[str, RecipeStep]  # The key is the step's label.
    columns: ColumnSchema  # The columns after the last step.
    dataset_columns: ColumnTypes
    quota: Quota

    @property
    def models(self) -> list[StepModel]:
        return list(dict.fromkeys(step.model for step in self.steps.values() if step.model))


def recipe_of(run: Run) -> Recipe:
    return Recipe.model_validate(run.values)


def pipeline_of(run: Run) -> Pipeline:
    return build_pipeline(recipe_of(run), run.context, run.tables)


def build_pipeline(recipe: Recipe, context: RunContext, tables: dict[str, StoredTable]) -> Pipeline:
    """Build the steps, or raise a `ConfigError`. If `tables` is empty, check all that can be checked without them."""
    if not recipe.source and not (recipe.sample and recipe.rows):
        raise ConfigError("A recipe needs a `source`, or `sample` and `rows`; add them.")
    if recipe.source:
        source = tables.get(recipe.source.table)
    else:
        source = StoredTable(digest="", column_types={}, batch_sizes=[])
    columns = ColumnSchema(context, source.column_types if source else None)
    for name, sampler in recipe.sample.items():
        with at("sample", name):
            columns.add(name, sampled_type(sampler, tables))
    build = BuildContext(columns=columns, tables=tables, default_model=recipe.model, default_revision=recipe.revision)
    steps = _build_steps(recipe, build)
    dataset_columns = _dataset_columns(recipe.output, columns)
    if source:
        _check_split_by(recipe.output, columns)
    quota = Quota(
        rows=recipe.rows,
        source_rows=source.rows if source else 0,
        attempt_limit=recipe.limits.attempts,
        token_limit=recipe.limits.tokens,
        rows_per_attempt=build.fan_out.rows,
        peak_rows_per_attempt=build.fan_out.peak_rows,
        is_bounded=build.fan_out.is_bounded,
    )
    return Pipeline(
        recipe=recipe,
        context=context,
        tables=tables,
        steps=steps,
        columns=columns,
        dataset_columns=dataset_columns,
        quota=quota,
    )


def _build_steps(recipe: Recipe, build: BuildContext) -> dict[str, RecipeStep]:
    steps = {}
    for number, spec in enumerate(recipe.steps):
        with at("steps", number, spec.kind):
            step = STEP_TYPES[spec.kind].build(spec.options, build)
        build.earlier_steps.append(step)
        steps[f"{number + 1}. {spec.kind}"] = step
    if recipe.output.messages:
        with at("output", "messages"):
            steps["messages"] = MessagesStep(recipe.output.messages, build)
    return steps


def _dataset_columns(output: OutputSpec, columns: ColumnSchema) -> ColumnTypes:
    names = []
    for number, name in enumerate(output.columns or columns.types):
        with at("output", "columns", number):
            names.append(columns.column(name, "`columns`"))
    if output.messages:
        names.append("messages")
    return {name: columns.types.get(name) for name in names}


def _check_split_by(output: OutputSpec, columns: ColumnSchema) -> None:
    if output.split_by and (output.split_by not in columns.types or output.split_by in columns.vector_digests):
        message = f"`split_by` must be one of {', '.join(columns.types)}, but no embedding."
        raise ConfigError(message, "output", "split_by")
