"""A linear layer in FP8, through torch's scaled product. A stored number times its scale is the value it stands for."""

import torch
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn
LARGEST_FP8 = torch.finfo(FP8).max


class ScaledLinear(nn.Module):
    """The input's scale comes from a calibration, so a row is rounded in the same way in any batch."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor

    def __init__(self, linear: nn.Linear, weight_scale: float, input_scale: float) -> None:
        super().__init__()
        device = linear.weight.device
        self.dtype = linear.weight.dtype
        self.bias = linear.bias
        self.scales = weight_scale, input_scale
        self.register_buffer("weight_scale", torch.tensor(weight_scale, device=device))
        self.register_buffer("input_scale", torch.tensor(input_scale, device=device))
        self.weight = nn.Parameter(_to_fp8(linear.weight, self.weight_scale), requires_grad=False)

    def forward(self, states: Tensor) -> Tensor:
        out = self.multiply(_to_fp8(states.flatten(0, -2), self.input_scale), self.weight, self.bias)
        return out.view(*states.shape[:-1], len(self.weight))

    def multiply(self, rounded: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply a weight that has this layer's scales to `[tokens, inputs]` that are in FP8 already."""
        is_fused = self.dtype != torch.float32  # CUDA's product takes no bias in float32.
        out = torch._scaled_mm(
            rounded, weight.T, self.input_scale, self.weight_scale, bias if is_fused else None, out_dtype=self.dtype
        )
        return out if is_fused or bias is None else out + bias


def _to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return (values.float() / scale).clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8, memory_format=torch.contiguous_format)
