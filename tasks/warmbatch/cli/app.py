"""The list of commands, and how errors become exit statuses."""

import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer

from warmbatch.cli.command import Command
from warmbatch.cli.commands import (
    control,
    doctor,
    fleet,
    inspect,
    models,
    plan,
    recipe_run,
    recipes,
    run,
    schedules,
    submit,
    weights,
)
from warmbatch.cli.commands.serve import serve
from warmbatch.cli.exits import Exit
from warmbatch.cli.flags.generator import with_flags
from warmbatch.cli.output.logs import log_as_notes
from warmbatch.cli.output.terminal import print_message
from warmbatch_worker.errors import Refused, WarmbatchError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_FROM_VARIABLES = {"auto_envvar_prefix": "WARMBATCH"}


def _group(name: str, help: str, **commands: Callable[..., None]) -> None:
    app.add_typer(group := typer.Typer(no_args_is_help=True, rich_markup_mode=None), name=name, help=help)
    for word, command in commands.items():
        group.command(word, cls=Command, context_settings=_FROM_VARIABLES)(with_flags(command))


for command in (
    *(run.run, plan.plan, submit.submit, submit.wait, inspect.status, inspect.results, inspect.jobs, inspect.workers),
    *(control.pause, control.resume, control.cancel, submit.retry, control.delete),
    *(fleet.worker, fleet.controller, serve, fleet.up, models.calibrate, models.stage, doctor.doctor),
):
    app.command(cls=Command, context_settings=_FROM_VARIABLES)(with_flags(command))
_group(
    "recipe",
    "Make a dataset of exactly N accepted rows.",
    run=recipe_run.run,
    **{name: getattr(recipes, name) for name in ("submit", "status", "latest", "results", "cancel", "delete")},
)
_group("schedule", "Run a recipe or a job by cron.", add=schedules.add, list=schedules.show, remove=schedules.remove)
_group("weights", "Give warm workers new weights.", publish=weights.publish, list=weights.show, remove=weights.remove)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("warmbatch"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Give it a file of prompts; get every row back exactly once."""


def main() -> None:
    log_as_notes()
    try:
        app(prog_name="warmbatch")
    except WarmbatchError as error:
        print_message(f"Error: {error}")
        sys.exit(Exit.REFUSED if isinstance(error, Refused) else Exit.UNFINISHED)
    except OSError as error:  # From a library's own files, such as a cache on a full disk.
        print_message(f"Error: {error}; fix that and run the same command again, which keeps what is stored.")
        sys.exit(Exit.UNFINISHED)
    except MemoryError:
        print_message(
            "Error: The machine ran out of memory; lower --max-num-seqs or --kv-cache-memory-bytes and run again."
        )
        sys.exit(Exit.UNFINISHED)
