"""The commands that do a start-up's slow work ahead of time: `calibrate` and `stage`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from warmbatch.cli.exits import abandon_at_once, on_signal
from warmbatch.cli.flags.common import InputFlags, ModelName, Rounds, SampleOptions, StoreFlags
from warmbatch.cli.output.terminal import print_message
from warmbatch.cli.output.trials_report import show_trials
from warmbatch.comparison.calibration import calibrate_engine
from warmbatch.comparison.sample import Sample, open_sample
from warmbatch.jobs.options import InputOptions
from warmbatch.models.engine_selection import select_engine
from warmbatch.models.resolve import check_worker_extra, warm_up
from warmbatch.models.worker_options import HubOptions, WorkerOptions
from warmbatch.storage.addresses import store_at
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import KINDS, files_to_stage, find_model
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.options import Option, option_name

_MAX_NAMED = 20  # The most files that a message names.


def calibrate(
    *,
    sample: InputFlags,
    model: ModelName,
    rounds: Rounds = 1,
    options: SampleOptions,
    worker_options: WorkerOptions,
    fleet: StoreFlags,
) -> None:
    """Choose the engine, and calibrate FP8, ahead of the workers.

    It leaves its choice for `--engine auto`, FP8 measurements and Gaudi's compiled graphs in the store.

    Give it the workers' flags, and a sample of your rows as INPUT, of which the first 1,000 are taken unless you give
    --limit. It tries each engine and mode on them, and stores the fastest that passes the self-check.

    Without INPUT, --quantize is fp8 by default, and any --calibration-data is the sample. With no sample at all, it
    starts up once, as a worker would, and chooses nothing.
    """
    if not fleet.store:
        raise Refused("The measurements go to the workers' store; give --store or WARMBATCH_STORE.")
    address = None
    if sample.is_given:
        address = sample.address()
    else:
        worker_options = replace(worker_options, quantize=worker_options.quantize or "fp8")
        if worker_options.engine == "auto":
            address = worker_options.calibration_data
    with on_signal(abandon_at_once):
        if address is None:
            _refuse_sample_options(options, rounds)
            _start_once(model, worker_options, fleet.store)
        else:
            with open_sample(address, model, options, worker_options) as opened:
                _choose_engine(opened, store_at(fleet.store), rounds)


def _refuse_sample_options(options: InputOptions, rounds: int) -> None:
    given = [*options.given(InputOptions.model_fields), *(["rounds"] if rounds > 1 else [])]
    if given:
        raise Refused(f"{option_name(given[0])} is for a sample; name one after the command, or leave it out.")


def _start_once(model: str, options: WorkerOptions, store_address: str) -> None:
    check_worker_extra()
    settings = options.settings()
    store = store_at(store_address)
    models = options.find_models(model)
    settings, note = select_engine(models, settings, store)
    if note:
        print_message(note)
    profile = warm_up(models, settings, store).profile
    print_message(f"{store} has the calibration of {model} for {profile.device}, {profile.dtype}: {profile.variant}.")


def _choose_engine(sample: Sample, store: Store, rounds: int) -> None:
    record = calibrate_engine(sample, store, rounds)
    show_trials(record.trials)
    if not record.ranking:
        error = Refused if all(trial.state == "skipped" for trial in record.trials) else WarmbatchError
        raise error("No engine answered a row, so no choice was stored; the lines above say why.")
    quantized = {"fp8": " and FP8", "int8": " and int8", None: ", without FP8"}[sample.settings.quantize]
    form = f"{record.device.dtype}{quantized}"
    print_message(
        f"{store} has the calibration of {record.model} for {record.device.kind}, {form}: "
        f"--engine auto now takes {record.ranking[0]}."
    )


def stage(
    model: Annotated[str, Option("A hub id or a folder.", metavar="MODEL", is_argument=True)],
    address: Annotated[
        str, Option("An empty place, such as s3://bucket/models/name.", metavar="ADDRESS", is_argument=True)
    ],
    *,
    hub: HubOptions,
) -> None:
    """Copy a model or an adapter to a bucket. Workers then take it from there instead of asking the Hub."""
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
