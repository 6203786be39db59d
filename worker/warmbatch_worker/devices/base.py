"""What start-up asks of a device."""

from typing import Any

import torch

from warmbatch_worker.cache import Cache
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.engines.planned.backend import Backend
from warmbatch_worker.settings import Decoding
from warmbatch_worker.worker import Memory


class Device:
    """The steps of the padded engine's start-up are in their order. Only Gaudi has much to do in them."""

    name: str
    kind: str  # Devices of one kind can share FP8 measurements.
    description: str
    token_budget: int  # Tokens in a step of the planned engine, unless the operator says otherwise.
    prompt_budget: int  # Likewise, the prompt tokens of a padded batch.
    cache_share: float  # Of the memory that is free once the model is loaded.
    compiles_shapes = False

    def choose_dtype(self, asked: str, checkpoint: torch.dtype | None) -> torch.dtype:
        raise NotImplementedError

    def memory(self) -> Memory:
        raise NotImplementedError

    def planned_backend(self, model: Any, context: int) -> Backend:
        raise NotImplementedError

    def prepare_libraries(self, *, fp8: bool) -> None:
        """Before any model is built."""

    def restore_recipes(self, cache: Cache, facts: object) -> None:
        """Before anything is compiled. `facts` is what decides the graphs beyond the settings."""

    def generator(self, model: Any, pad: int, decoding: Decoding, assistant: Any = None) -> Generator:
        """For a model that may still be on the host. Refuses the settings that the model cannot honour."""
        return Generator(model, pad, decoding, assistant)

    def place(self, model: Any) -> None:
        model.to(self.name)

    def accelerate(self, generator: Generator, *, fp8: bool) -> None:
        """Graphs or kernels, once the models are placed."""

    def settle_constants(self, model: Any, *, fp8: bool) -> None:
        """Last before the warm-up."""

    def end_warm_up(self) -> int | None:
        """Returns the number of graphs that were compiled, where there are any."""
        return None
