"""What start-up asks of a device."""

from typing import Any, Protocol

import torch

from warmbatch_worker.engines.planned.backend import Backend
from warmbatch_worker.worker import Memory


class Device(Protocol):
    name: str
    description: str
    token_budget: int  # Tokens a step, unless the operator says otherwise.
    cache_share: float  # Of the memory that is free once the model is loaded.

    def choose_dtype(self, asked: str, checkpoint: torch.dtype | None) -> torch.dtype: ...

    def memory(self) -> Memory: ...

    def planned_backend(self, model: Any, context: int) -> Backend: ...
