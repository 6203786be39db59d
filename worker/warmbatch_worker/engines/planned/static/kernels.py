"""The operations for which a device may have kernels of its own."""

from typing import Protocol

import torch
from torch import Tensor


class FusedKernels(Protocol):
    def attention(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
        """Return attention's output. The states are `[batch, heads, tokens, size]`, and `bias` is added to scores."""

    def partial_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
    ) -> tuple[Tensor, Tensor]:
        """Return the same output, and the log-sum-exp of each query's scores as `[batch, heads, tokens, 1]`."""

    def rms_norm(self, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Normalize `[batch, tokens, width]` as Llama does."""

    def rotate(self, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply Llama's rotary embedding to `[tokens, heads, size]`. `cos` and `sin` are `[tokens, 1, size]`."""


class Fp8Kernels:
    """FP8 in plain torch operations. A stored number times its scale is the value that it stands for."""

    storage = torch.uint8  # Torch cannot index FP8 on every device.
    largest: float = torch.finfo(torch.float8_e4m3fn).max

    def encode(self, values: Tensor, scale: Tensor) -> Tensor:
        """Round values to FP8. They must be within `largest` times the scale."""
        return (values / scale).to(torch.float8_e4m3fn).view(self.storage)

    def decode(self, stored: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return stored.view(torch.float8_e4m3fn).to(dtype).mul_(scale)

    def matmul(self, left: Tensor, left_scale: Tensor, stored: Tensor, scale: Tensor, *, transposed: bool) -> Tensor:
        """Multiply by stored matrices. A device that multiplies in FP8 encodes `left` with `left_scale` first."""
        right = self.decode(stored, scale, left.dtype)
        return left @ (right.mT if transposed else right)

    def saturate(self, values: Tensor, scale: Tensor) -> Tensor:
        """Clamp values to what FP8 holds at that scale. Beyond it, the cast gives NaN or infinity."""
        limit = (scale * self.largest).to(values.dtype)
        return values.clamp(-limit, limit)
