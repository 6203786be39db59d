"""Starts a real worker, through the real start-up sequence, on a card whose large tensors have no values."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from habana_frameworks import card
from habana_frameworks.card import recipes
from habana_frameworks.torch import hpu

from counting.records import Setup
from counting.rows import CALIBRATION
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import SKELETON, Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.loading.loaders import load_model
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.ranks.group import Ranks
from warmbatch_worker.runners import base as runners
from warmbatch_worker.scratch import fresh_folder
from warmbatch_worker.startup import sequence
from warmbatch_worker.startup.self_check import SelfChecker
from warmbatch_worker.worker import Worker

_CALIBRATION_TOKENS = 2


class StartedWorker(NamedTuple):
    worker: Worker
    model: Any
    idle_layers: list[Any]  # They keep their memory.
    model_bytes: int
    warm_up_bytes: int
    compilations: int


class _MetaLoader:
    """Runs the real loader on the meta device, and remembers the last model that it loaded."""

    model: Any = None

    def load(self, *arguments: Any, **options: Any) -> Any:
        # DeepSpeed would give a model without weights some memory on the host.
        with torch.device("meta"), mock.patch.object(torch.nn.Module, "to_empty", lambda module, **_: module):
            self.model = load_model(*arguments, **options)
        return self.model


class _AbsentRanks(Ranks):
    """Takes the place of the other ranks' processes. The stand-in's collectives need none."""

    def __init__(self, *_: object) -> None:
        self.meeting_place = fresh_folder(None) / "rendezvous"


def default_settings(setup: Setup) -> WorkerSettings:
    """Return the settings of an operator who names only the engine, the cards and FP8."""
    return WorkerSettings(
        device=setup.card.device,
        engine=setup.engine,
        tensor_parallel=setup.sizes.ranks,
        fp8=CALIBRATION if setup.dtype == "fp8" else None,
        kv_cache_dtype="fp8" if (setup.dtype, setup.engine) == ("fp8", "planned") else "auto",
    )


def start(setup: Setup, settings: WorkerSettings, folder: Path, depth: int) -> StartedWorker:
    """Return a warm worker that has loaded and sized all layers, and runs only the first `depth` of them."""
    setup.sizes.save(folder)
    models = Models(find_model(str(folder), kinds=(SKELETON,)))
    loader = _MetaLoader()
    idle_layers: list[Any] = []
    memory_before: dict[str, int] = {}
    compilations_before: dict[str, int] = {}

    def on_phase(name: str) -> None:
        memory_before[name] = card.memory.in_use
        compilations_before[name] = counts.compilations
        if name == "graphs":  # The FP8 calibration is left out, since only a first start has it.
            recipes.loaded.clear()
            hpu.reset_peak_memory_stats()
        if name in ("agreement", "warm_up"):
            idle_layers.extend(loader.model.base_model.layers[depth:])
            del loader.model.base_model.layers[depth:]
            loader.model.config.num_hidden_layers = depth

    with (
        card.count() as counts,
        mock.patch.object(runners, "load_model", loader.load),
        mock.patch.object(sequence, "Followers", _AbsentRanks),
        mock.patch.object(calibration, "ANSWER_TOKENS", _CALIBRATION_TOKENS),
        mock.patch.object(SelfChecker, "run", return_value=None),  # There are no values to compare.
    ):
        cache = StoreCache(DirectoryStore(folder / "store"))
        worker = sequence.start_worker(models, settings, cache, exit_on_lost_rank, on_phase)
    return StartedWorker(
        worker=worker,
        model=loader.model,
        idle_layers=idle_layers,
        model_bytes=memory_before["graphs"],
        warm_up_bytes=card.memory.in_use - memory_before.get("agreement", memory_before["warm_up"]),
        compilations=counts.compilations - compilations_before["graphs"],
    )
