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
    verify,
    weights,
)
from warmbatch.cli.commands.serve import serve
from warmbatch.cli.exits import Exit
from warmbatch.cli.flags.generator import with_flags
from warmbatch.cli.output.logs import log_as_notes
from warmbatch.cli.output.terminal import print_message
from warmbatch_worker.errors import Refused, WarmbatchError

COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "plan": plan.plan,
    "submit": submit.submit,
    "wait": submit.wait,
    "status": inspect.status,
    "results": inspect.results,
    "jobs": inspect.jobs,
    "workers": inspect.workers,
    "usage": inspect.usage,
    "pause": control.pause,
    "resume": control.resume,
    "cancel": control.cancel,
    "retry": submit.retry,
    "delete": control.delete,
    "worker": fleet.worker,
    "controller": fleet.controller,
    "serve": serve,
    "up": fleet.up,
    "calibrate": models.calibrate,
    "stage": models.stage,
    "doctor": doctor.doctor,
    "verify": verify.verify,
    "recipe run": recipe_run.run,
    "recipe submit": recipes.submit,
    "recipe status": recipes.status,
    "recipe latest": recipes.latest,
    "recipe results": recipes.results,
    "recipe cancel": recipes.cancel,
    "recipe delete": recipes.delete,
    "schedule add": schedules.add,
    "schedule list": schedules.show,
    "schedule run": schedules.run,
    "schedule remove": schedules.remove,
    "weights publish": weights.publish,
    "weights list": weights.show,
    "weights remove": weights.remove,
}
_GROUP_HELP = {
    "recipe": "Make a dataset of exactly N accepted rows.",
    "schedule": "Run a recipe or a job by cron.",
    "weights": "Give warm workers new weights.",
}


def _build_app() -> typer.Typer:
    root = typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    groups = {"": root}
    for name, help in _GROUP_HELP.items():
        groups[name] = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
        root.add_typer(groups[name], name=name, help=help)
    for words, command in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        register = groups[group].command(name, cls=Command, context_settings={"auto_envvar_prefix": "WARMBATCH"})
        register(with_flags(command))
    return root


app = _build_app()


def _show_version(is_given: bool) -> None:
    if is_given:
        print(version("warmbatch"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Give it a file of prompts; get every row back exactly once."""


# Calling `app` would build the parsers of all the commands anew each time.
_parse_and_run = typer.main.get_command(app)


def main() -> None:
    log_as_notes()
    try:
        _parse_and_run(prog_name="warmbatch")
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
