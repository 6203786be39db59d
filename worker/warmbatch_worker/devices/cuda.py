"""One NVIDIA card."""

import importlib.util
import logging
from typing import Any

import torch

from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.cuda_graphs import CudaGraphs
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.fp8_linear import Fp8Support, scaled_product
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.static.backend import GraphSupport
from warmbatch_worker.engines.planned.triton_backend.card import Card
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.profile import DeviceMemory

log = logging.getLogger(__name__)

_OLDEST_FOR_TRITON = (8, 0)  # On older cards it does not use the matrix units.


class Cuda(Device):
    name = "cuda"
    collectives = "nccl"
    prompt_budget = 32768
    token_budget = 4096
    cache_share = 0.7  # The rest is for a step's activations.
    memory_share = 0.85  # The rest is for graphs, and what torch does not count.
    reserved_bytes = 2**30

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        super().__init__(settings, rank)
        if not torch.cuda.is_available():
            remedy = "install a CUDA build of torch"
            if torch.version.cuda:
                remedy = (
                    f"check that the card and its driver support CUDA {torch.version.cuda}, for which torch is built"
                )
            raise Refused(f"torch finds no CUDA device; use {option_set_to('device', 'cpu')}, or {remedy}.")
        self._check_count(torch.cuda.device_count())
        torch.cuda.set_device(rank)
        self.kind = self.description = torch.cuda.get_device_name()
        self.card = current_card()
        self._all_graphs: list[CudaGraphs] = []

    def choose_dtype(self, requested: str, checkpoint: torch.dtype | None) -> torch.dtype:
        if requested != "auto":
            chosen: torch.dtype = getattr(torch, requested)
            return chosen
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native and checkpoint != torch.float16 else torch.float16

    def memory(self) -> DeviceMemory:
        card = self.rank  # Only the engine's thread has it as its default.
        free, total = torch.cuda.mem_get_info(card)
        return DeviceMemory(
            in_use=torch.cuda.memory_allocated(card), peak=torch.cuda.max_memory_allocated(card), free=free, total=total
        )

    def sampler(self) -> Sampler:
        return DeviceSampler()

    def fp8_support(self) -> Fp8Support:
        return Fp8Support(scaled_product if self.card.has_fp8 else None)

    def check_libraries(self, resolved: ResolvedConfig) -> None:
        if resolved.settings.fp8 and not self.card.has_fp8:
            raise Refused(
                f"The {self.kind} cannot multiply in FP8, which needs compute capability 8.9; leave out "
                f"{option_name('quantize')}. Any card has {option_set_to('kv_cache_dtype', 'fp8')}."
            )

    def planned_backend(self, model: Any, resolved: ResolvedConfig, *, with_graphs: bool) -> DeviceBackend:
        settings = resolved.settings
        # A calibration is stored before any self-check, so it takes the plain path.
        if settings.static_shapes or not (with_graphs and settings.use_triton and self._runs_triton()):
            return super().planned_backend(model, resolved, with_graphs=with_graphs)
        from warmbatch_worker.engines.planned.triton_backend.backend import TritonBackend

        # Transformers' experts and offloaded layers make the host wait, which a graph cannot. If one rank failed to
        # record a collective, the others would wait for it for ever.
        can_record = not planned_support(model.config).mixture_of_experts and resolved.loader != "offload"
        has_graphs = can_record and resolved.ranks == 1 and not settings.enforce_eager
        return TritonBackend(
            model,
            context=resolved.context,
            rows=settings.max_num_seqs,
            tokens=self.step_tokens(settings),
            card=self.card,
            record=self._new_graphs().record if has_graphs else None,
            ranks=resolved.attention_ranks,
            fp8_cache=settings.kv_cache_dtype == "fp8",
        )

    def settle_constants(self, model: Any, resolved: ResolvedConfig) -> None:
        torch.cuda.empty_cache()  # Else the weights that were joined or converted would not count as free.
        torch.cuda.reset_peak_memory_stats()  # Else a calibration's peak would hide that of a step.

    def end_warm_up(self) -> int | None:
        return self.compilations() or None

    def compilations(self) -> int:
        return sum(graphs.count for graphs in self._all_graphs)

    def _runs_triton(self) -> bool:
        if self.card.capability < _OLDEST_FOR_TRITON:
            obstacle = f"The {self.kind} is too old for the Triton kernels"
        elif importlib.util.find_spec("triton") is None:
            obstacle = "Triton is not installed"
        else:
            return True
        log.warning(f"{obstacle}, so the worker uses torch's operations, which is several times slower.")
        return False

    def _graphs(self, *, record: bool) -> GraphSupport:
        if not record or self._settings.enforce_eager:
            return GraphSupport()
        return GraphSupport(self._new_graphs().by_shape)

    def _new_graphs(self) -> CudaGraphs:
        self._all_graphs.append(CudaGraphs())
        return self._all_graphs[-1]


def current_card() -> Card:
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Card(
        capability=(properties.major, properties.minor),
        processors=properties.multi_processor_count,
        # Older releases of torch do not tell. This much is the least on any card that runs the kernels.
        shared_memory=getattr(properties, "shared_memory_per_block_optin", 99 * 1024),
    )
