"""One NVIDIA card."""

from typing import Any

import torch

from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.planned.backend import Backend
from warmbatch_worker.engines.planned.portable.backend import PortableBackend
from warmbatch_worker.errors import Refused
from warmbatch_worker.worker import Memory


class Cuda(Device):
    name = kind = "cuda"
    prompt_budget = 32768
    token_budget = 4096
    cache_share = 0.7  # The rest is for a step's activations.

    def __init__(self, threads: int | None) -> None:
        if not torch.cuda.is_available():
            raise Refused("torch finds no CUDA device; use --device cpu, or install a CUDA build of torch.")
        if threads:
            torch.set_num_threads(threads)
        self.description = torch.cuda.get_device_name()

    def choose_dtype(self, asked: str, checkpoint: torch.dtype | None) -> torch.dtype:
        if asked != "auto":
            chosen: torch.dtype = getattr(torch, asked)
            return chosen
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native and checkpoint != torch.float16 else torch.float16

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info()
        return Memory(torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), free, total)

    def planned_backend(self, model: Any, context: int) -> Backend:
        return PortableBackend(model.to("cuda"), context)
