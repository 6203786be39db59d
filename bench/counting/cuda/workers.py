"""Starts a real worker, through the real start-up sequence, on an H100 that is not there."""

import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from counting.hardware import H100
from counting.models import ModelSizes
from counting.rows import CALIBRATION
from support import cuda
from warmbatch.models.resolve import exit_on_lost_rank
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.store.directory import DirectoryStore
from warmbatch_worker.checkpoints.source import SKELETON, Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.loading.loaders import load_model
from warmbatch_worker.loading.quantization import calibration
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.runners import base as runners
from warmbatch_worker.startup.self_check import SelfChecker
from warmbatch_worker.startup.sequence import start_worker


class _AbsentH100(cuda.StandinCuda):
    card = cuda.H100

    def memory(self) -> DeviceMemory:
        return DeviceMemory(in_use=0, peak=0, free=H100.memory, total=H100.memory)


def start_engine(
    sizes: ModelSizes,
    dtype: str,
    replay: Callable[[Callable[[], None]], None],
    has_values: bool = False,
    **options: Any,
) -> PlannedEngine:
    """Return the engine of a worker with the default settings. `replay` is given what a graph would do."""

    class Graphs:
        count = 0

        def record(self, run: Callable[[], None]) -> Callable[[], None]:
            return lambda: replay(run)

    def load(*arguments: Any, **keywords: Any) -> Any:
        with nullcontext() if has_values else torch.device("meta"):
            return load_model(*arguments, **keywords)

    if dtype == "fp8":
        options |= {"fp8": CALIBRATION, "kv_cache_dtype": "fp8"}
    settings = WorkerSettings(**{"device": "cuda", "dtype": "bfloat16"} | options)
    with (
        tempfile.TemporaryDirectory() as folder,
        cuda.on_a_card(_AbsentH100, Graphs),
        mock.patch.object(runners, "load_model", load),
        mock.patch.object(calibration, "ANSWER_TOKENS", 1),
        mock.patch.object(SelfChecker, "run", return_value=None),  # There are no values to compare.
    ):
        sizes.save(Path(folder))
        models = Models(find_model(folder, kinds=(SKELETON,)))
        cache = StoreCache(DirectoryStore(Path(folder, "store")))
        engine = start_worker(models, settings, cache, exit_on_lost_rank, lambda _: None).engine
    assert isinstance(engine, PlannedEngine)
    return engine
