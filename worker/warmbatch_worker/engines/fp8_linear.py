"""A linear layer that holds an FP8 checkpoint's own values and scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.input_rounding import InputRounding
from warmbatch_worker.engines.scaled_linear import FP8, LARGEST_FP8

# Applies a layer to `[tokens, inputs]`.
Product = Callable[["Fp8Linear", Tensor], Tensor]


class Fp8Linear(nn.Module):
    weight_scale: Tensor

    def __init__(self, plain: Any, weight: Tensor, scales: Tensor, rounding: InputRounding, product: Product) -> None:
        """It takes the place of `plain`. `scales` is `[outputs, groups]`, for the groups that `rounding` has."""
        super().__init__()
        if (shrinkage := rounding.largest_fp8 / LARGEST_FP8) != 1:
            weight = (weight.float() * shrinkage).to(FP8)
            scales = scales / shrinkage
        self.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
        self.register_buffer("weight_scale", scales.contiguous())
        self.dtype: torch.dtype = plain.weight.dtype
        self.bias = plain.bias
        self.lora_weights = getattr(plain, "lora_weights", {})
        self.rounding = rounding
        self.has_blocks = rounding.scheme.group_size is not None
        self.product = plain_product if self.has_blocks else product

    def forward(self, states: Tensor, product: Product | None = None) -> Tensor:
        return (product or self.product)(self, states.flatten(0, -2)).view(*states.shape[:-1], len(self.weight))

    def expanded_weight(self) -> Tensor:
        groups = self.weight.to(self.dtype).view(*self.weight_scale.shape, -1)
        return (groups * self.weight_scale[:, :, None]).to(self.dtype).flatten(1)


def plain_product(layer: Fp8Linear, states: Tensor) -> Tensor:
    """Expand the weight for this one product, which then needs no kernel for FP8."""
    return linear(layer.rounding(states), layer.expanded_weight(), layer.bias)


def scaled_product(layer: Fp8Linear, states: Tensor) -> Tensor:
    """Multiply in FP8 through torch."""
    return multiply_scaled(*layer.rounding.encode(states), layer.weight, layer.weight_scale, layer.bias, layer.dtype)


def multiply_scaled(
    rounded: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Apply a weight with a scale for each output to FP8 inputs with one scale, or with one for each token."""
    if dtype == torch.bfloat16:  # CUDA's product applies such scales only for this type.
        scales = scales.expand(len(rounded), 1).contiguous()
        return torch._scaled_mm(rounded, weight.T, scales, weight_scales.view(1, -1), bias, out_dtype=dtype)
    one = scales.new_ones(())
    out = torch._scaled_mm(rounded, weight.T, one, one, out_dtype=torch.float32).mul_(scales).mul_(weight_scales.T)
    return (out if bias is None else out + bias).to(dtype)


class Fp8Support(NamedTuple):
    """What a device can do with FP8 checkpoints."""

    product: Product | None = None  # For layers without blocks. A device that has none gets expanded weights.
    largest: float = LARGEST_FP8  # It is FP8's own largest value, or half of that.
