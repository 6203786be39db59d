"""Starts a real worker, through the real start-up sequence, on a card whose large tensors have no values."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from counting.records import Setup
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import SKELETON, Models, find_model
from warmbatch_worker.config.settings import Fp8Settings, WorkerSettings
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.request import Request
from warmbatch_worker.runners import base as runners
from warmbatch_worker.startup import sequence
from warmbatch_worker.startup.self_check import SelfChecker
from warmbatch_worker.worker import Worker

# Scales change no count, so the calibration is as short as can be, and its result is not judged.
_CALIBRATION = Fp8Settings(prompts=(Request([[3, 4]], seed=0), Request([[5, 6]], seed=0)), min_agreement=0.0)
_CALIBRATION_TOKENS = 2


class StartedWorker(NamedTuple):
    worker: Worker
    model: Any


class _AbsentRanks(Ranks):
    """Takes the place of the other ranks' processes. The stand-in's collectives need none."""

    def __init__(self, folder: Path) -> None:
        self.meeting_place = folder / "rendezvous"


def default_settings(setup: Setup) -> WorkerSettings:
    """Return the settings of an operator who names only the engine, the cards and FP8."""
    return WorkerSettings(
        device=setup.card.device,
        engine=setup.engine,
        tensor_parallel=setup.sizes.ranks,
        fp8=_CALIBRATION if setup.dtype == "fp8" else None,
        kv_cache_dtype="fp8" if (setup.dtype, setup.engine) == ("fp8", "planned") else "auto",
    )


def start(setup: Setup, settings: WorkerSettings, folder: Path, on_phase: Callable[[str, Any], None]) -> StartedWorker:
    """Return a warm worker. `on_phase` gets the name of each phase as it begins, and the model once there is one."""
    setup.sizes.save(folder)
    models = Models(find_model(str(folder), kinds=(SKELETON,)))
    model = None

    def load_model(*arguments: Any, load: Callable[..., Any] = runners.load_model, **options: Any) -> Any:
        nonlocal model
        with torch.device("meta"):
            model = load(*arguments, **options)
        return model

    with (
        mock.patch.object(runners, "load_model", load_model),
        mock.patch.object(sequence, "Followers", lambda *_: _AbsentRanks(folder)),
        mock.patch.object(calibration, "ANSWER_TOKENS", _CALIBRATION_TOKENS),
        mock.patch.object(SelfChecker, "run", return_value=None),  # There are no values to compare.
    ):
        cache = StoreCache(DirectoryStore(folder / "store"))
        worker = sequence.start_worker(models, settings, cache, exit_on_lost_rank, lambda name: on_phase(name, model))
    return StartedWorker(worker, model)
