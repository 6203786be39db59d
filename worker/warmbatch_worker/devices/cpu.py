"""The machine's own processor, within the limits of the container if there is one."""

import platform
import sys
from typing import Any

import psutil
import torch

from warmbatch_worker.architectures.table import why_not_planned
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.devices import host
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.spinning import yield_to_other_processes
from warmbatch_worker.engines.padded.generator import HfGenerator, has_own_code
from warmbatch_worker.engines.planned.backend import DeviceBackend
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic
from warmbatch_worker.engines.planned.cpu.backend import CpuBackend
from warmbatch_worker.engines.planned.cpu.kernels.processor import HAS_BFLOAT16_PRODUCTS, is_bfloat16
from warmbatch_worker.engines.planned.cpu.linear import compile_for_any_weights
from warmbatch_worker.engines.planned.cpu.patched import pack_linear_layers, swap_packed_layers
from warmbatch_worker.engines.planned.static.backend import GraphSupport
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import DeviceMemory


class Cpu(Device):
    name = kind = "cpu"
    collectives = "gloo"
    prompt_budget = 8192
    token_budget = 1056  # Whole tiles of the matrix kernel, and enough of them to repay reading the weights.
    cache_share = 0.5  # Other programs need memory too.

    def __init__(self, settings: WorkerSettings, rank: int) -> None:
        threads = settings.threads
        cores = host.visible_cores()
        if threads and threads > cores:
            raise Refused(f"{option_name('threads')} is {threads}, but this process may use {cores} cores; lower it.")
        super().__init__(settings, rank)
        if settings.tensor_parallel == 1:  # An encoder's devices are cores here.
            self._check_count(host.allowed_cores(), "core")
        if torch.get_num_threads() > 1:
            yield_to_other_processes()
        features = torch.backends.cpu.get_cpu_capability() + (" with bfloat16" if HAS_BFLOAT16_PRODUCTS else "")
        self.description = f"{platform.machine()} CPU ({features}), threads: {torch.get_num_threads()}"

    def choose_dtype(self, requested: str, checkpoint: torch.dtype | None) -> torch.dtype:
        return torch.bfloat16 if is_bfloat16(requested, bool(self._settings.int8)) else torch.float32

    def memory(self) -> DeviceMemory:
        machine = psutil.virtual_memory()
        process = psutil.Process().memory_info()
        total = min([machine.total, *host.memory_limits()])
        sharers = self._settings.processes
        free = min(machine.available // sharers, total // sharers - process.rss)
        return DeviceMemory(in_use=process.rss, peak=max(process.rss, _peak_bytes()), free=free, total=total)

    def planned_backend(self, model: Any, resolved: ResolvedConfig, *, with_graphs: bool) -> DeviceBackend:
        if not resolved.runs_cpu_kernels(model.config):
            return super().planned_backend(model, resolved, with_graphs=with_graphs)
        settings = resolved.settings
        return CpuBackend(model, resolved.context, fp8_cache=settings.kv_cache_dtype == "fp8", int8=bool(settings.int8))

    def prepare_libraries(self, resolved: ResolvedConfig) -> None:
        if resolved.settings.takes_new_weights:
            compile_for_any_weights(Arithmetic.on_torchs_threads(getattr(torch, resolved.dtype)))

    def accelerate(self, generator: HfGenerator, resolved: ResolvedConfig) -> None:
        self.pack_layers(generator.model, resolved)
        if generator.assistant is not None:
            _pack(generator.assistant)

    def pack_layers(self, model: Any, resolved: ResolvedConfig) -> None:
        if not resolved.keeps_layers:
            _pack(model)

    def place_vision(self, model: Any) -> None:
        pack_linear_layers(model, model.dtype)

    def swap_weights(self, served: Any, other: Any) -> None:
        super().swap_weights(served, other)
        swap_packed_layers(served, other)

    def encoder_graphs(self, stage: Any, resolved: ResolvedConfig) -> GraphSupport:
        pack_linear_layers(stage.layers, getattr(torch, resolved.dtype))
        stage.float()  # As in the planned engine, the data type is only that of the products.
        return GraphSupport()


def _pack(model: Any) -> None:
    if not why_not_planned(model.config) and not has_own_code(model):  # Others may read a layer's weights.
        pack_linear_layers(model, model.dtype)


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
