"""Runs the linear layers that read the same input as one product."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.planned.lora import lora_weights_of
from warmbatch_worker.engines.planned.triton_backend.kernels.elementwise import quantize
from warmbatch_worker.engines.scaled_linear import FP8, ScaledLinear


class Projection:
    """Gives the layers' outputs side by side. Layers that are a library's, or that have adapters, run one by one."""

    def __init__(self, *layers: Any) -> None:
        self._layers = layers
        first = layers[0]
        self._is_plain = all(type(each) is nn.Linear and not lora_weights_of(each) for each in layers)
        is_scaled = all(type(each) is ScaledLinear and each.scales == first.scales for each in layers)
        # If it has a scale, whatever makes the input may round it to FP8.
        self.fp8_scale: Tensor | None = first.input_scale if is_scaled else None
        if self._is_plain or is_scaled:
            self._weight = _joined([each.weight for each in layers])
            self._bias = None if first.bias is None else _joined([each.bias for each in layers])

    def __call__(self, states: Tensor) -> Tensor:
        """`states` is `[tokens, inputs]`."""
        if self._is_plain:
            return linear(states, self._weight, self._bias)
        if self.fp8_scale is not None:
            rounded = states if states.dtype == FP8 else quantize(states, self.fp8_scale)
            scaled: ScaledLinear = self._layers[0]
            return scaled.multiply(rounded, self._weight, self._bias)
        outputs = [layer(states[None])[0] for layer in self._layers]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0].contiguous()

    def add_to(self, residual: Tensor, states: Tensor) -> None:
        if self._is_plain and self._bias is None:
            residual.addmm_(states, self._weight.T)
        else:
            residual += self(states)


@torch.no_grad()
def _joined(parameters: list[Tensor]) -> Tensor:
    """Return the parameters as one tensor. They become views of it, so it takes no memory and gets any new weights."""
    if len(parameters) == 1:
        return parameters[0]
    joined = torch.cat(parameters)
    for parameter, part in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return joined
