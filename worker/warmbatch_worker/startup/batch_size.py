"""Tells `doctor` and `plan` how many rows would run together, without reading a weight."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from warmbatch_worker.checkpoints import model as checkpoint
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.devices.gaudi.device import Hpu
from warmbatch_worker.loading.quantization.checkpoint_form import on_device
from warmbatch_worker.profile import BatchSize, DeviceMemory
from warmbatch_worker.runners.capacity import rows_that_fit
from warmbatch_worker.runners.padded_sizing import longest_lengths, row_context
from warmbatch_worker.startup.resolve import with_weight_bytes

_GAUDI_2_BYTES = int(94.62 * 2**30)  # What the bridge lets a process allocate.
_EMPTY_GAUDI_2 = DeviceMemory(in_use=0, peak=0, free=_GAUDI_2_BYTES, total=_GAUDI_2_BYTES)
_USUAL_PROMPT = 1024
_USUAL_ANSWER = 256


@dataclass(frozen=True, kw_only=True)
class BatchSizer:
    """Sizes the batches of a model that generates text, in the planned or the padded engine."""

    resolved: ResolvedConfig  # With its data type and the bytes of its weights.
    device: type[Device]
    description: str
    memory: DeviceMemory  # Before the model is loaded.

    @classmethod
    def on(cls, device: Device, resolved: ResolvedConfig) -> "BatchSizer":
        """Return the sizer for an open device. Raise `Refused` if the weights do not fit."""
        memory = device.memory()
        resolved = _with_weights(on_device(resolved, device), device.choose_dtype, memory)
        return cls(resolved=resolved, device=type(device), description=device.description, memory=memory)

    @classmethod
    def on_gaudi_2(cls, resolved: ResolvedConfig) -> "BatchSizer":
        """Return the sizer for a card that need not be here. Raise `Refused` if the weights do not fit."""
        resolved = _with_weights(resolved, Hpu.choose_dtype, _EMPTY_GAUDI_2)
        return cls(resolved=resolved, device=Hpu, description="Gaudi 2", memory=_EMPTY_GAUDI_2)

    def size(self, prompt: int, answer: int) -> BatchSize:
        """Return the batch for rows of these lengths. Raise `Refused` if a worker would find no room for a cache."""
        config = checkpoint.load_config(self.resolved.models.main)
        rows = rows_that_fit(config, self.resolved, self.device, self.memory, prompt, answer)
        return BatchSize(rows=rows, prompt_tokens=prompt, answer_tokens=answer, device=self.description)

    def examples(self) -> list[BatchSize]:
        """Return the batches for rows of a usual length, and for rows with the longest prompt if those are longer."""
        config = checkpoint.load_config(self.resolved.models.main)
        context = row_context(self.resolved) - self.resolved.virtual_tokens
        longest_prompt, longest_answer = longest_lengths(config, self.resolved.settings.decoding, context)
        answer = max(1, min(_USUAL_ANSWER, longest_answer, context // 4))
        longest_prompt = min(longest_prompt, context - answer)
        return [self.size(prompt, answer) for prompt in sorted({min(_USUAL_PROMPT, longest_prompt), longest_prompt})]


def _with_weights(
    resolved: ResolvedConfig, choose_dtype: Callable[[str, torch.dtype | None], torch.dtype], memory: DeviceMemory
) -> ResolvedConfig:
    config = checkpoint.read_config(resolved.models.main)
    dtype = choose_dtype(resolved.settings.dtype, checkpoint.checkpoint_dtype(config))
    return with_weight_bytes(replace(resolved, dtype=str(dtype).removeprefix("torch.")), config, memory.free)
