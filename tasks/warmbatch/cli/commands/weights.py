"""`warmbatch weights`: new weights for the workers that follow them."""

from typing import Annotated

from warmbatch.cli.flags.common import Json, StoreFlags
from warmbatch.cli.output.report import moment
from warmbatch.cli.output.terminal import print_json, print_message, print_result, print_table
from warmbatch.models import published_weights
from warmbatch_worker.options import Option

_Model = Annotated[str, Option("The name that the workers serve.", metavar="NAME")]


def publish(
    folder: Annotated[str, Option("A checkpoint: a path or an s3:// address.", metavar="DIR", is_argument=True)],
    *,
    model: _Model,
    fleet: StoreFlags,
) -> None:
    """Copy a checkpoint into the store, and print its version. Jobs that start from now on get it."""
    print_result(published_weights.publish(fleet.connection().prepared_store(), model, folder))


def show(*, model: _Model, json: Json = False, fleet: StoreFlags) -> None:
    """List a model's published weights, newest first."""
    found = list(published_weights.published(fleet.connection().store, model))
    if json:
        print_json(found)
    elif found:
        rows = ([each.version, moment(each.at), f"{each.size / 2**20:,.1f}", each.source] for each in found)
        print_table([["VERSION", "PUBLISHED", "MiB", "FROM"], *rows])
    else:
        print_message(f"{model} has no published weights; `warmbatch weights publish` adds some.")


def remove(
    version: Annotated[str, Option("As `weights list` shows it.", metavar="VERSION", is_argument=True)],
    *,
    model: _Model,
    fleet: StoreFlags,
) -> None:
    """Delete published weights that no unfinished job needs."""
    published_weights.remove(fleet.connection().store, model, version)
