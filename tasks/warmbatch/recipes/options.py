"""The options of a recipe's run, wherever it is made."""

import datetime
from typing import Annotated

from pydantic import AfterValidator

from warmbatch.jobs.options import Options, Seed
from warmbatch.recipes.definition.recipe_file import RecipeFile
from warmbatch.recipes.state.run_context import RunContext
from warmbatch_worker.options import Option


def _check_day(text: str) -> str:
    try:
        is_day = datetime.date.fromisoformat(text) > datetime.date.min  # A run needs a yesterday.
    except ValueError:
        is_day = False
    if not is_day:
        raise ValueError("should be such as 2026-01-31")
    return text


class RecipeOptions(Options):
    seed: Annotated[
        Seed | None,
        Option("Replaces the recipe's seed. Another seed is another run.", metavar="N", changes_answers=True),
    ] = None
    date: Annotated[
        Annotated[str, AfterValidator(_check_day)] | None,
        Option("What {{ run.date }} is. The default is today in UTC.", metavar="DAY", changes_answers=True),
    ] = None
    continues: Annotated[
        bool,
        Option("Begin in the source where the last such run stopped.", flags=("--continue",), changes_answers=True),
    ] = False

    def run_context(self, file: RecipeFile) -> RunContext:
        """Return what the recipe's templates know of a run with these options."""
        day = datetime.date.fromisoformat(self.date) if self.date else datetime.datetime.now(datetime.UTC).date()
        midnight = datetime.datetime.combine(day, datetime.time(), datetime.UTC)
        return RunContext.at(midnight, file.recipe.seed if self.seed is None else self.seed)
