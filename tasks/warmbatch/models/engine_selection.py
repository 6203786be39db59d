"""Decides what `--engine auto` stands for: a job's pinned engine, or else the one that `calibrate` chose.

Where there is neither, the settings keep `auto`, and the worker takes its device's default.
"""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple, get_args

from warmbatch.jobs.records import ModelPin
from warmbatch.jobs.runner.fingerprint import PinnedEngine
from warmbatch.models import engine_records
from warmbatch.models.child_process import call_in_child
from warmbatch.models.engine_records import EngineRecord
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.engine_choice import check_options
from warmbatch_worker.config.fingerprint import pinned_settings
from warmbatch_worker.config.settings import ENCODER_TASKS, HpuMode, WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.candidates import TEXT_ENGINES, Candidate
from warmbatch_worker.startup.device_identity import has_mode_to_set, identify_device, likely_device


class Selection(NamedTuple):
    settings: WorkerSettings
    note: str | None = None  # It tells the user what was followed, or why a record was not.


def select_engine(models: Models, settings: WorkerSettings, store: Store, pin: ModelPin | None = None) -> Selection:
    """Return the settings with which to start a worker on this machine. An error of the store is never passed over."""
    if pin:
        return _follow_pin(models, settings, pin)
    if not _may_follow_record(models, settings, store):
        return Selection(settings)
    if has_mode_to_set(settings) or settings.separate_copies > 1:  # Copies need every card for themselves.
        device = call_in_child(identify_device, models.main, settings)
    else:
        device = identify_device(models.main, settings)
    record = engine_records.read_record(store, models, engine_records.model_form(models, settings), device)
    return _follow_record(models, settings, record)


def predict_engine(models: Models, settings: WorkerSettings, store: Store) -> Selection:
    """Do what `select_engine` does, for a dry run. A card that is named need not be here, so any of its kind counts."""
    if settings.device in ("auto", "cpu") or not _may_follow_record(models, settings, store):
        return select_engine(models, settings, store)
    found = engine_records.records_on_any_device(store, models, engine_records.model_form(models, settings))
    fitting = (each for each in found if each.device.name == settings.device)
    record = next((each for each in fitting if settings.dtype in ("auto", each.device.dtype)), None)
    return _follow_record(models, settings, record)


def possible_engines(models: Models, settings: WorkerSettings) -> dict[PinnedEngine, WorkerSettings]:
    """Return the settings with which a worker could follow a pin, by what that pin would say.

    The model is not checked, because a pin for it shows that the engine has run it.
    """
    if settings.engine != "auto":
        return {}
    device = likely_device(settings)
    possible = {}
    for engine in TEXT_ENGINES:
        for mode in get_args(HpuMode) if device == "hpu" else ("auto",):
            with suppress(Refused):
                applied = Candidate(engine, mode).applied_to(settings)
                check_options(engine, applied, models, device)
                possible[PinnedEngine(engine, pinned_settings(applied, models))] = applied
    return possible


def _follow_pin(models: Models, settings: WorkerSettings, pin: ModelPin) -> Selection:
    if settings.engine != "auto" or pin.engine not in TEXT_ENGINES:
        return Selection(settings)
    matching = (each for engine, each in possible_engines(models, settings).items() if engine.matches(pin))
    # If none matches, the start-up names the option that the pinned engine lacks.
    followed = next(matching, replace(settings, engine=pin.engine))
    if pin.engine == "planned" and likely_device(settings) != "hpu":  # It is the default there.
        return Selection(followed)
    return Selection(followed, f"Using the {pin.engine} engine, with which the job began.")


def _may_follow_record(models: Models, settings: WorkerSettings, store: Store) -> bool:
    is_open = settings.engine == "auto" and settings.task not in ENCODER_TASKS
    return is_open and engine_records.has_records(store, models)


def _follow_record(models: Models, settings: WorkerSettings, record: EngineRecord | None) -> Selection:
    """Take the fastest engine of the record that can honour the worker's options."""
    if record is None:
        return Selection(
            settings,
            f"Using the default engine: `calibrate` chose one for {models.main.name}, but with another kind of device, "
            "dtype, quantization, adapter, offloading or tensor parallelism.",
        )
    winner = record.ranking[0]
    when = f"on {record.device.kind} on {datetime.fromtimestamp(record.created_at, UTC):%Y-%m-%d}"
    obstacles = {each: each.why_unsuitable(models, settings, record.device.name) for each in record.ranking}
    if not obstacles[winner]:
        return Selection(winner.applied_to(settings), f"Using {winner}, which `calibrate` chose {when}.")
    passed_over = f"`calibrate` chose {winner} {when}, but it does not suit this worker: {obstacles[winner]}"
    if suitable := next((each for each in record.ranking if not obstacles[each]), None):
        return Selection(suitable.applied_to(settings), f"{passed_over} Using {suitable}, the fastest that does.")
    return Selection(settings, f"{passed_over} Using the default engine.")
