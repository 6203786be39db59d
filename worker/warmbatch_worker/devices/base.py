"""What start-up asks of a device."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import Decoding, WorkerSettings
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.engines.sampler import SampleTokens
from warmbatch_worker.engines.weight_swap import swap_tensors
from warmbatch_worker.errors import Refused
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.startup_cache import StartupCache

_SLOWEST_RANK = timedelta(hours=2)  # One may be loading or compiling. A dead one is noticed otherwise.


class Device:
    """The steps of the start-up are in their order. Only Gaudi has much to do in them."""

    name: str
    kind: str  # Devices of one kind can share FP8 measurements.
    description: str
    collectives: str
    token_budget: int  # Tokens in a step of the planned engine, unless the operator says otherwise.
    prompt_budget: int  # Likewise, the prompt tokens of a padded batch.
    cache_share: float  # Of the memory that is free once the model is loaded,
    memory_share: float | None = None  # or, where a step's memory is measured, of all: for the model and that too.
    compiles_shapes = False

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        self.rank, self._ranks, self._layout = rank, settings.ranks, settings.layout
        if settings.threads:
            torch.set_num_threads(settings.threads)

    def choose_dtype(self, asked: str, checkpoint: torch.dtype | None) -> torch.dtype:
        raise NotImplementedError

    def memory(self) -> DeviceMemory:
        raise NotImplementedError

    def token_sampler(self) -> SampleTokens:
        """For logits that are wherever this device lets rows adjust them."""
        from warmbatch_worker.engines.planned.cpu.backend import sample_with_kernel

        return sample_with_kernel

    def step_tokens(self, settings: WorkerSettings) -> int:
        return settings.max_num_batched_tokens or self.token_budget

    def has_static_shapes(self, settings: WorkerSettings) -> bool:
        return self.compiles_shapes if settings.static_shapes is None else settings.static_shapes

    def check_libraries(self, plan: ResolvedConfig) -> None:
        """Without loading them."""

    def prepare_libraries(self, plan: ResolvedConfig) -> None:
        """Before any model is built."""

    def meet(self, place: Path) -> None:
        """Returns when all ranks have. A file needs no port."""
        store = distributed.FileStore(str(place), self._ranks)  # type: ignore[attr-defined]
        distributed.init_process_group(self.collectives, None, _SLOWEST_RANK, self._ranks, self.rank, store)

    def wait_for_ranks(self) -> None:
        if self._ranks > 1:
            distributed.barrier()

    def restore_recipes(self, cache: StartupCache, plan: ResolvedConfig, variant: str) -> None:
        """On rank 0, before anything is compiled."""

    def generator(self, model: Any, pad: int, decoding: Decoding, assistant: Any = None) -> HfGenerator:
        """For a model that may still be on the host. Refuses the settings that the model cannot honour."""
        return HfGenerator(model, pad, decoding, assistant)

    def place(self, model: Any) -> None:
        model.to(self.name)

    def accelerate(self, generator: HfGenerator, plan: ResolvedConfig) -> None:
        """The padded engine's graphs or kernels, once the models are placed."""

    def planned_backend(self, model: Any, plan: ResolvedConfig, *, with_graphs: bool) -> DeviceBackend:
        settings = plan.settings
        cache = plan.head_shares, settings.kv_cache_dtype == "fp8"
        if not self.has_static_shapes(settings):
            return TorchBackend(model, plan.context, *cache)
        limits = plan.context, settings.max_num_seqs, self.step_tokens(settings)
        return StaticBackend(model, *limits, self._graphs(record=with_graphs), *cache)

    def pack_like_served(self, model: Any, plan: ResolvedConfig) -> None:
        """Give the padded engine's next weights the layers that `accelerate` gave its first."""

    def swap_weights(self, served: Any, other: Any) -> None:
        swap_tensors(served, other)

    def encoder_graphs(self, stage: Any, plan: ResolvedConfig) -> GraphSupport:
        """It may give the stage this device's kernels too."""
        return GraphSupport()

    def settle_constants(self, model: Any, plan: ResolvedConfig) -> None:
        """Last before the model runs."""

    def end_warm_up(self) -> int | None:
        """Returns the number of graphs that were compiled, where there are any."""
        return None

    def save_recipes(self) -> None:
        """On rank 0."""

    def _graphs(self, *, record: bool) -> GraphSupport:
        return GraphSupport()

    def _check_count(self, count: int, kind: str = "card") -> None:
        if self._ranks > count:
            sees = f"{count} {kind}{'s' * (count != 1)}"
            raise Refused(f"{self._layout} needs {self._ranks} devices, but this process sees {sees}; ask for fewer.")
