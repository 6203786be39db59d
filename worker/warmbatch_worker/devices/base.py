"""What the start-up asks of a device."""

from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import DecodingOptions, WorkerSettings
from warmbatch_worker.devices.host import fit_threads
from warmbatch_worker.devices.moving import ties_kept
from warmbatch_worker.engines.fp8_linear import Fp8Support
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.static.backend import GraphSupport, StaticBackend
from warmbatch_worker.engines.planned.torch_backend.backend import TorchBackend
from warmbatch_worker.engines.sampler import HostSampler, Sampler
from warmbatch_worker.engines.weight_swap import swap_tensors
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to
from warmbatch_worker.profile import DeviceMemory
from warmbatch_worker.startup_cache import StartupCache

_SLOWEST_RANK = timedelta(hours=2)  # One may be loading or compiling. A dead one is noticed otherwise.


class Device:
    """The methods are in the order of the start-up's steps. Only Gaudi has much to do in them."""

    name: str
    kind: str  # Devices of one kind can share FP8 measurements and a choice of engine.
    description: str
    collectives: str  # The name of torch.distributed's back end.
    token_budget: int  # The tokens in a step of the planned engine, unless the operator says otherwise.
    prompt_budget: int  # The prompt tokens in a batch of the padded engine, likewise.
    cache_share: float  # The KV cache's share of the memory that is free once the model is loaded.
    # Where this is set, the model, a step of the planned engine and its cache get this share of all memory.
    memory_share: float | None = None
    reserved_bytes = 0  # They stay free beside that step, also where other programs hold much of the device.
    compiles_shapes = False
    mode = ""  # On Gaudi, an `HpuMode` other than auto.

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        self.rank = rank
        self._ranks = settings.ranks
        self._settings = settings
        fit_threads(settings)

    def choose_dtype(self, requested: str, checkpoint: torch.dtype | None) -> torch.dtype:
        """Return the data type to compute in. One that the device lacks has been refused by `config.rules`."""
        raise NotImplementedError

    def memory(self) -> DeviceMemory:
        raise NotImplementedError

    def sampler(self) -> Sampler:
        """Return the sampler for logits on this device."""
        from warmbatch_worker.engines.planned.cpu.backend import sample_with_kernel

        return HostSampler(sample_with_kernel)

    @classmethod
    def step_tokens(cls, settings: WorkerSettings) -> int:
        return settings.max_num_batched_tokens or cls.token_budget

    @classmethod
    def has_static_shapes(cls, settings: WorkerSettings) -> bool:
        return cls.compiles_shapes if settings.static_shapes is None else settings.static_shapes

    def fp8_support(self) -> Fp8Support:
        return Fp8Support()

    def check_libraries(self, resolved: ResolvedConfig) -> None:
        """Refuse missing or unsuitable libraries, without loading them."""

    def prepare_libraries(self, resolved: ResolvedConfig) -> None:
        """Set up the libraries, before any model is built."""

    def meet(self, place: Path) -> None:
        """Join the other ranks, and return once all have joined. They meet in a file, which needs no port."""
        store = distributed.FileStore(str(place), self._ranks)  # type: ignore[attr-defined]
        distributed.init_process_group(
            self.collectives, timeout=_SLOWEST_RANK, world_size=self._ranks, rank=self.rank, store=store
        )

    def wait_for_ranks(self) -> None:
        if self._ranks > 1:
            distributed.barrier()

    def keep_recipes(self, cache: StartupCache, resolved: ResolvedConfig, variant: str) -> AbstractContextManager[None]:
        """Fetch the graphs that earlier starts compiled, and save those that are compiled within this context.

        Rank 0 enters it before anything is compiled.
        """
        return nullcontext()

    def generator(
        self, model: Any, resolved: ResolvedConfig, pad: int, decoding: DecodingOptions, assistant: Any = None
    ) -> HfGenerator:
        """Wrap a model, which may still be on the host, or refuse the settings that it cannot honour."""
        return HfGenerator(model, pad, decoding, assistant)

    def slot_model(self, model: Any, resolved: ResolvedConfig) -> SlotModel | None:
        """Prepare a model that FP8 has not yet converted to run in slots, if it does so here."""
        return None

    def place(self, model: Any) -> None:
        with ties_kept(model):
            model.to(self.name)

    def place_vision(self, model: Any) -> None:
        """Place a vision encoder, which runs outside the engine's graphs."""
        self.place(model)

    def place_offloaded(self, model: Any) -> None:
        """Place a model that has layers on disk, on a device that its loader could not put it on."""

    def accelerate(self, generator: HfGenerator, resolved: ResolvedConfig) -> None:
        """Give the padded engine's models this device's graphs or kernels, once they are placed."""

    def accelerate_slots(self, slots: SlotModel) -> None:
        """Do the same for a model that runs in slots."""

    def planned_backend(self, model: Any, resolved: ResolvedConfig, *, with_graphs: bool) -> DeviceBackend:
        settings = resolved.settings
        fp8_cache = settings.kv_cache_dtype == "fp8"
        if not self.has_static_shapes(settings):
            return TorchBackend(model, resolved.context, ranks=resolved.attention_ranks, fp8_cache=fp8_cache)
        return StaticBackend(
            model,
            context=resolved.context,
            rows=settings.max_num_seqs,
            tokens=self.step_tokens(settings),
            graphs=self._planned_graphs(model.config, record=with_graphs),
            ranks=resolved.attention_ranks,
            fp8_cache=fp8_cache,
        )

    def pack_layers(self, model: Any, resolved: ResolvedConfig) -> None:
        """Give the padded engine's next weights the layers that `accelerate` gave its first."""

    def swap_weights(self, served: Any, other: Any) -> None:
        swap_tensors(served, other)

    def encoder_graphs(self, stage: Any, resolved: ResolvedConfig) -> GraphSupport:
        """Return how an encoder's stage is recorded. This may also give the stage the device's kernels."""
        return GraphSupport()

    def settle_constants(self, model: Any, resolved: ResolvedConfig) -> None:
        """Tell the device which tensors never change. It is the last step before the model runs."""

    def end_warm_up(self) -> int | None:
        """Return the number of graphs that were compiled, where there are any."""
        return None

    def compilations(self) -> int:
        """Return the number of graphs that this process has compiled or recorded."""
        return 0

    def cpu_fallbacks(self) -> Counter[str]:
        """Return how often each operation has run on the CPU, because the card does not have it."""
        return Counter()

    def synchronize(self) -> None:
        """Wait until the device has compiled and run all that it was given."""

    def end_graph(self) -> None:
        """End the graph that a lazy device is collecting."""

    def _planned_graphs(self, config: Any, *, record: bool) -> GraphSupport:
        return self._graphs(record=record)

    def _graphs(self, *, record: bool) -> GraphSupport:
        return GraphSupport()

    def _check_count(self, count: int, kind: str = "card") -> None:
        """Refuse more ranks than there are devices."""
        if self._ranks <= count:
            return
        names = ("tensor_parallel", "data_parallel", "pipeline_parallel")
        sizes = {name: getattr(self._settings, name) or 1 for name in names}
        requested = " with ".join(option_set_to(name, size) for name, size in sizes.items() if size > 1)
        found = f"1 {kind}" if count == 1 else f"{count} {kind}s"
        raise Refused(f"{requested} needs {self._ranks} devices, but this process sees {found}; ask for fewer.")
