"""Measures or estimates the memory that a step works in, so that the KV cache can have the rest."""

import math
from collections.abc import Callable
from typing import Any

import torch

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.devices.base import Device
from warmbatch_worker.engines.planned.backend import LOGIT_ROWS, ModelBackend
from warmbatch_worker.engines.planned.static.buckets import WORKSPACE
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.profile import DeviceMemory

_LAYER_TENSORS = 4  # How many tensors as wide as the MLP, and as the model, a layer holds at once.
_LOGIT_TENSORS = 12  # How many float32 tensors of the logits' size the sampler holds at once.


def working_bytes(backend: ModelBackend, memory: Callable[[], DeviceMemory], tokens: int, context: int) -> int:
    """Run the largest step, and return the memory that it took. The cache must be allocated again afterwards."""
    step = Step()
    blocks = 0
    for start in range(0, tokens, context):
        length = min(context, tokens - start)
        needed = math.ceil(length / backend.block_size)
        step.spans.append(Span(0, length, list(range(blocks, blocks + needed))))
        blocks += needed
    step.tokens.extend([0] * tokens)
    step.outputs.extend(range(min(tokens, LOGIT_ROWS)))
    backend.allocate(blocks)
    before = memory()
    backend.profile_run(step)
    after = memory()
    # An earlier peak, from loading, hides the step's. Then what it has kept is all that can be seen.
    return max(0, (after.peak if after.peak > before.peak else after.in_use) - before.in_use)


def estimated_working_bytes(config: Any, resolved: ResolvedConfig, device: Device | type[Device]) -> int:
    """Return a generous guess at the same memory, from the model's sizes alone."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    values = device.step_tokens(resolved.settings) * (inner + config.hidden_size) * _LAYER_TENSORS
    logits = LOGIT_ROWS * config.vocab_size * _LOGIT_TENSORS * torch.float32.itemsize
    return int(WORKSPACE + values * getattr(torch, resolved.dtype).itemsize + logits)
