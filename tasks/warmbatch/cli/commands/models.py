"""The commands that do a start-up's slow work ahead of time: `calibrate` and `stage`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warmbatch.cli.exits import leave_at_once, on_signal
from warmbatch.cli.flags import fleet_options as fleet
from warmbatch.cli.flags import options
from warmbatch.cli.flags.worker_flags import with_worker_flags
from warmbatch.cli.output.terminal import print_message
from warmbatch.models.resolve import check_worker_extra, warm_up
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage.addresses import store_at
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import KINDS, files_to_stage, find_model

_NAMED = 20  # Files, in a message.


@with_worker_flags
def calibrate(
    *, model: fleet.WorkerModel, flags: WorkerOptions, store: fleet.Store = None, config: options.Config = None
) -> None:
    """Leave FP8 measurements and recipes in the store. It starts up once, as a worker with these flags would."""
    if not store:
        raise Refused("The measurements go to the workers' store; give --store or WARMBATCH_STORE.")
    check_worker_extra()
    settings, storage = replace(flags, quantize="fp8").settings(), store_at(store)
    with on_signal(leave_at_once):
        profile = warm_up(flags.find_models(model), settings, storage).profile
    print_message(f"{storage} has the calibration of {model} for {profile.device}, {profile.dtype}: {profile.variant}.")


def stage(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id or a folder.")],
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="An empty place, such as s3://bucket/models/name.")],
    *,
    revision: options.Revision = None,
    token: options.Token = None,
    config: options.Config = None,
) -> None:
    """Copy a model or an adapter to a bucket. Workers then take it from there instead of asking the hub."""
    from warmbatch.models.staging import stage_model

    check_worker_extra()

    def files() -> dict[str, Path]:
        wanted, left_out = files_to_stage(find_model(model, revision, token, False, KINDS))
        if left_out:
            more = f" and {len(left_out) - _NAMED} more" if len(left_out) > _NAMED else ""
            print_message(f"Leaving out what loading does not read: {', '.join(left_out[:_NAMED])}{more}.")
        return wanted

    stage_model(files, address)
    print_message(f"Staged {model}. Workers take it with: --model {address} --served-model-name {model}")
