"""The commands that do a start-up's slow work ahead of time: `calibrate` and `stage`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from warmbatch.cli.exits import leave_at_once, on_signal
from warmbatch.cli.flags.common import StoreFlags
from warmbatch.cli.output.terminal import print_message
from warmbatch.models.resolve import check_worker_extra, warm_up
from warmbatch.models.worker_options import HubOptions, WorkerOptions
from warmbatch.storage.addresses import store_at
from warmbatch_worker.checkpoints.source import KINDS, files_to_stage, find_model
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import Option

_MAX_NAMED = 20  # The most files that a message names.


def calibrate(
    *,
    model: Annotated[str, Option("A hub id, a folder, or an s3:// address that `stage` filled.", metavar="NAME")],
    worker_options: WorkerOptions,
    fleet: StoreFlags,
) -> None:
    """Leave FP8 measurements and recipes in the store. It starts up once, as a worker with these flags would."""
    if not fleet.store:
        raise Refused("The measurements go to the workers' store; give --store or WARMBATCH_STORE.")
    check_worker_extra()
    settings = replace(worker_options, quantize="fp8").settings()
    store = store_at(fleet.store)
    with on_signal(leave_at_once):
        profile = warm_up(worker_options.find_models(model), settings, store).profile
    print_message(f"{store} has the calibration of {model} for {profile.device}, {profile.dtype}: {profile.variant}.")


def stage(
    model: Annotated[str, Option("A hub id or a folder.", metavar="MODEL", is_argument=True)],
    address: Annotated[
        str, Option("An empty place, such as s3://bucket/models/name.", metavar="ADDRESS", is_argument=True)
    ],
    *,
    hub: HubOptions,
) -> None:
    """Copy a model or an adapter to a bucket. Workers then take it from there instead of asking the hub."""
    from warmbatch.models.staging import stage_model

    check_worker_extra()

    def files() -> dict[str, Path]:
        wanted, left_out = files_to_stage(
            find_model(model, hub.revision, hub.token, trust_remote_code=False, kinds=KINDS)
        )
        if left_out:
            more = f" and {len(left_out) - _MAX_NAMED} more" if len(left_out) > _MAX_NAMED else ""
            print_message(f"Leaving out what loading does not read: {', '.join(left_out[:_MAX_NAMED])}{more}.")
        return wanted

    stage_model(files, address)
    print_message(f"Staged {model}. Workers take it with: --model {address} --served-model-name {model}")
