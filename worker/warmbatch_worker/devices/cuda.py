"""One NVIDIA card."""

import torch
from torch import Tensor

from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.static.backend import GraphSupport
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_set_to
from warmbatch_worker.profile import DeviceMemory


class Cuda(Device):
    name = "cuda"
    collectives = "nccl"
    prompt_budget = 32768
    token_budget = 4096
    cache_share = 0.7  # The rest is for a step's activations.
    memory_share = 0.85  # The rest is for graphs, and what torch does not count.

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        super().__init__(settings, rank)
        if not torch.cuda.is_available():
            raise Refused(
                f"torch finds no CUDA device; use {option_set_to('device', 'cpu')}, or install a CUDA build of torch."
            )
        self._check_count(torch.cuda.device_count())
        torch.cuda.set_device(rank)
        self.kind = self.description = torch.cuda.get_device_name()
        self._recorded: CudaGraphs | None = None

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

    def end_warm_up(self) -> int | None:
        return self.compilations() if self._recorded else None

    def compilations(self) -> int:
        return len(self._recorded.graphs) if self._recorded else 0

    def _graphs(self, *, record: bool) -> GraphSupport:
        def keep(module: torch.nn.Module) -> CudaGraphs:
            self._recorded = CudaGraphs(module)
            return self._recorded

        return GraphSupport(keep) if record else GraphSupport()


class CudaGraphs:
    """Records and replays a graph for each shape of a pass. They share memory, as none leaves a result in it."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._pool = torch.cuda.graph_pool_handle()
        self.graphs: dict[tuple[int, ...], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def __call__(self, packed: Tensor, *shape: int) -> None:
        if shape not in self.graphs:
            self._module(packed, *shape)  # Libraries choose kernels and take workspace on a first run.
            graph, inputs = self.graphs[shape] = torch.cuda.CUDAGraph(), packed.clone()
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                self._module(inputs, *shape)
        graph, inputs = self.graphs[shape]
        inputs.copy_(packed)
        graph.replay()
