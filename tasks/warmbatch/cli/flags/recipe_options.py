"""The flags for recipes and schedules, each defined once."""

from typing import Annotated

from typer import Argument, Option

from warmbatch.jobs.options import check_options
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.options import RecipeOptions
from warmbatch.recipes.state.run_context import RunContext
from warmbatch.schedules.records import Overlap


def occasion_of(script: RecipeFile, seed: int | None, day: str | None) -> RunContext:
    return check_options(RecipeOptions, {"seed": seed, "date": day}).run_context(script)


File = Annotated[str, Argument(metavar="FILE", help="The recipe, in YAML.")]
Reference = Annotated[str, Argument(metavar="RUN", help="A run's id, or a recipe's name for its newest run.")]
AnyReference = Annotated[str | None, Argument(metavar="[RUN]", help="A run's id, or a recipe's name for its newest.")]
RunId = Annotated[str, Argument(metavar="RUN", help="The run's id.")]
RecipeName = Annotated[str, Argument(metavar="NAME", help="The recipe's name.")]
Folder = Annotated[str, Option("-o", "--output", metavar="DIR", help="The dataset's folder.")]
AnyFolder = Annotated[str | None, Option("-o", "--output", metavar="DIR", help="The dataset's folder.")]
FleetFolder = Annotated[
    str | None, Option("-o", "--output", metavar="DIR", help="s3://…, or a path with --wait; in the store by default.")
]
Seed = Annotated[int | None, Option(metavar="N", help="Replaces the recipe's. Another seed is another run.")]
Date = Annotated[str | None, Option(metavar="DAY", help="What {{ run.date }} is; today in UTC by default.")]
Continue = Annotated[bool, Option("--continue", help="Begin in the source where the last such run stopped.")]
Preview = Annotated[bool, Option("--preview", help="Show a few rows through every step, and keep nothing.")]
Retention = Annotated[str | None, Option(metavar="TIME", help="Delete a run that long after it ends, such as 90d.")]

ScheduleName = Annotated[str, Argument(metavar="NAME", help="The schedule's name.")]
Work = Annotated[str, Argument(metavar="FILE", help="A recipe (.yaml), or the input of a job as for `submit`.")]
Cron = Annotated[str, Option(metavar="FIELDS", help="When: minute, hour, day, month and weekday, as in '30 2 * * *'.")]
Timezone = Annotated[str, Option(metavar="ZONE", help="Of those times and of {{ run.date }}, such as Europe/Berlin.")]
WhenBusy = Annotated[Overlap, Option(help="What a run does that is due while the last one is going.")]
CatchUp = Annotated[int, Option(min=0, max=100, metavar="N", help="Of the runs missed in an outage, make the last N.")]
DatedOutput = Annotated[
    str | None, Option("-o", "--output", metavar="ADDRESS", help="Such as s3://bucket/{{ run.date }}/; else the store.")
]
ScheduleSeed = Annotated[int | None, Option(metavar="N", help="Each run's seed comes from it and the due time.")]
Replace = Annotated[bool, Option("--replace", help="Change a schedule that exists.")]
