"""The linear layer, which takes the best product that the processor has for its weights."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from warmbatch_worker.engines.int8_linear import Int8Linear
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, as_tensor, padded, whole_vectors, zeros
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES
from warmbatch_worker.engines.planned.cpu.onednn import OneDnnFloats, OneDnnInt8, passes_trial
from warmbatch_worker.engines.planned.cpu.panels import FloatPanels, Int8Panels, Int8Weight

Weight = Tensor | Int8Weight  # It is `[outputs, inputs]`.


class _Product(Protocol):
    def multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        """Write the product to `out`, or with `accumulate` add it. Rows are padded to whole vectors."""


def weight_of(layer: Any) -> Weight:
    if isinstance(layer, Int8Linear):
        return Int8Weight(layer.weight.detach(), layer.weight_scale[:, 0])
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight


class Linear:
    def __init__(self, weight: Weight, bias: Tensor | None, arithmetic: Arithmetic) -> None:
        self.outputs, inputs = (weight.values if isinstance(weight, Int8Weight) else weight).shape
        self.width = whole_vectors(self.outputs)
        self.input_width = whole_vectors(inputs)
        self._bias = None if bias is None else padded(bias)
        self._product = self._packed(weight, arithmetic)

    def write(self, inputs: Array, out: Array) -> Array:
        if self._bias is not None:
            out[:] = self._bias
        self._multiply(inputs, out, self._bias is not None)
        return out

    def add(self, inputs: Array, out: Array) -> None:
        if self._bias is not None:
            out += self._bias
        self._multiply(inputs, out, True)

    def _multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        self._product.multiply(inputs, out, accumulate)

    def _packed(self, weight: Weight, arithmetic: Arithmetic) -> _Product:
        def suits_amx(dtype: torch.dtype) -> bool:
            return arithmetic.has_amx and passes_trial(self.width, self.input_width, dtype, arithmetic.threads)

        if arithmetic.rounds_to_int8 and not isinstance(weight, Int8Weight):
            weight = Int8Weight.rounded(weight, arithmetic)
        if isinstance(weight, Int8Weight):
            return OneDnnInt8(weight, arithmetic) if suits_amx(torch.int8) else Int8Panels(weight, arithmetic)
        if arithmetic.inputs == np.uint16 and weight.dtype == torch.bfloat16 and suits_amx(torch.bfloat16):
            return OneDnnFloats(weight)
        return FloatPanels(weight, arithmetic)


def compile_for_any_weights(arithmetic: Arithmetic) -> None:
    """Compile both matrix kernels. Weights that bfloat16 holds exactly have one of their own."""
    for value in (1.0, 1 / 3):
        weight = torch.full((LANES, LANES), value, dtype=as_tensor(zeros((0,), arithmetic.storage)).dtype)
        Linear(weight, None, arithmetic).write(zeros((1, LANES), arithmetic.inputs), zeros((1, LANES), np.float32))
