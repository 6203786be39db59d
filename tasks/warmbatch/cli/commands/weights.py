"""`warmbatch weights`: new weights for the workers that follow them."""

from typing import Annotated

from typer import Argument, Option

from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.output.report import moment
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.fleet.connection import Connection
from warmbatch.models import published_weights

_Model = Annotated[str, Option(metavar="NAME", help="The name that the workers serve.")]


def publish(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A checkpoint: a path or an s3:// address.")],
    *,
    model: _Model,
    store: fleet.Store = None,
    config: options.Config = None,
) -> None:
    """Copy a checkpoint into the store, and print its version. Jobs that start from now on get it."""
    print_result(published_weights.publish(Connection(store, None).prepared_store(), model, folder))


def show(*, model: _Model, json: fleet.Json = False, store: fleet.Store = None, config: options.Config = None) -> None:
    """List a model's published weights, newest first."""
    found = list(published_weights.published(Connection(store, None).store, model))
    if json:
        print_json(found)
    elif found:
        rows = ([each.version, moment(each.at), f"{each.size / 2**20:,.1f}", each.source] for each in found)
        print_table([["VERSION", "PUBLISHED", "MiB", "FROM"], *rows])
    else:
        print_message(f"{model} has no published weights; `warmbatch weights publish` adds some.")


def remove(
    version: Annotated[str, Argument(metavar="VERSION", help="As `weights list` shows it.")],
    *,
    model: _Model,
    store: fleet.Store = None,
    config: options.Config = None,
) -> None:
    """Delete published weights that no unfinished job needs."""
    published_weights.remove(Connection(store, None).store, model, version)
