"""The list of commands, and how errors become exit statuses."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from warmbatch.cli import run
from warmbatch.cli.exits import Exit
from warmbatch.cli.terminal import NoteHandler, say
from warmbatch_worker.errors import Refused, WarmbatchError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"auto_envvar_prefix": "WARMBATCH"})(run.run)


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
    for package in ("warmbatch", "warmbatch_worker"):
        logging.getLogger(package).handlers = [NoteHandler()]
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app(prog_name="warmbatch")
    except WarmbatchError as error:
        say(f"Error: {error}")
        sys.exit(Exit.REFUSED if isinstance(error, Refused) else Exit.UNFINISHED)
    except OSError as error:  # From a library's own files, such as a cache on a full disk.
        say(f"Error: {error}; fix that and run the same command again, which keeps what is stored.")
        sys.exit(Exit.UNFINISHED)
    except MemoryError:
        say("Error: The machine ran out of memory; lower --max-num-seqs or --kv-cache-memory-bytes and run again.")
        sys.exit(Exit.UNFINISHED)
