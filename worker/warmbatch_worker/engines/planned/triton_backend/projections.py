"""Runs the linear layers that read the same input as one product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.fp8_linear import Fp8Linear, multiply_scaled
from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.engines.planned.triton_backend.kernels.block_product import multiply_blocks
from warmbatch_worker.engines.planned.triton_backend.kernels.elementwise import quantize, quantize_groups
from warmbatch_worker.engines.scaled_linear import FP8, ScaledLinear


def projection_of(*layers: Any) -> "Projection":
    first = layers[0]
    if any(type(each) is not type(first) or lora_weights_of(each) for each in layers):
        return Projection(layers)
    if type(first) is nn.Linear:
        return _Plain(layers)
    if type(first) is ScaledLinear and all(each.scales == first.scales for each in layers):
        return _Calibrated(layers)
    if type(first) is Fp8Linear and all(each.rounding.identity == first.rounding.identity for each in layers):
        return _FromCheckpoint(layers)
    return Projection(layers)


def fp8_product(layer: Fp8Linear, states: Tensor) -> Tensor:
    """Apply one layer of an FP8 checkpoint with the kernels."""
    return _multiply_fp8(layer, states.contiguous(), layer.weight, layer.weight_scale, layer.bias)


class Projection:
    """Gives the layers' outputs side by side. This class runs them one by one, which suits any layers."""

    fp8_scale: Tensor | None = None  # If it has one, whatever makes the input may round it to FP8.

    def __init__(self, layers: tuple[Any, ...]) -> None:
        self._layers = layers

    def __call__(self, states: Tensor) -> Tensor:
        """`states` is `[tokens, inputs]`."""
        outputs = [layer(states[None])[0] for layer in self._layers]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous()

    def add_to(self, residual: Tensor, states: Tensor) -> None:
        residual += self(states)


class _Joined(Projection):
    def __init__(self, layers: tuple[Any, ...]) -> None:
        super().__init__(layers)
        self._weight = _joined([each.weight for each in layers])
        self._bias = None if layers[0].bias is None else _joined([each.bias for each in layers])


class _Plain(_Joined):
    def __call__(self, states: Tensor) -> Tensor:
        return linear(states, self._weight, self._bias)

    def add_to(self, residual: Tensor, states: Tensor) -> None:
        if self._bias is None:
            residual.addmm_(states, self._weight.T)
        else:
            super().add_to(residual, states)


class _Calibrated(_Joined):
    def __init__(self, layers: tuple[Any, ...]) -> None:
        super().__init__(layers)
        self._first: ScaledLinear = layers[0]
        self.fp8_scale = self._first.input_scale

    def __call__(self, states: Tensor) -> Tensor:
        rounded = states if states.dtype == FP8 else quantize(states, self._first.input_scale)
        return self._first.multiply(rounded, self._weight, self._bias)


class _FromCheckpoint(_Joined):
    def __init__(self, layers: tuple[Any, ...]) -> None:
        super().__init__(layers)
        self._weight_scales = _joined([each.weight_scale for each in layers])
        self.fp8_scale = layers[0].rounding.scale

    def __call__(self, states: Tensor) -> Tensor:
        return _multiply_fp8(self._layers[0], states, self._weight, self._weight_scales, self._bias)


def _multiply_fp8(
    like: Fp8Linear, states: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None
) -> Tensor:
    """Round the states as that layer does, unless they are in FP8 already, and multiply them by the weight."""
    if (scales := like.rounding.scale) is None:
        rounded, scales = quantize_groups(states, states.shape[1] // weight_scales.shape[1])
    else:
        rounded = states if states.dtype == FP8 else quantize(states, scales)
    multiply = multiply_blocks if like.has_blocks else multiply_scaled
    return multiply(rounded, scales, weight, weight_scales, bias, like.dtype)


@torch.no_grad()
def _joined(parameters: list[Tensor]) -> Tensor:
    """Return the parameters as one tensor. They become views of it, so it takes no memory and gets any new weights."""
    if len(parameters) == 1:
        return parameters[0]
    joined = torch.cat(parameters)
    for parameter, part in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return joined
