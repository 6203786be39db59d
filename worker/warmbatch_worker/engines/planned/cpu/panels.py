"""Weights in the layout of our own kernels, and their products."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warmbatch_worker.engines.planned.cpu.arithmetic import (
    Arithmetic,
    as_tensor,
    padded,
    whole_vectors,
    zeros,
)
from warmbatch_worker.engines.planned.cpu.kernels.int8 import multiply_int8, round_rows
from warmbatch_worker.engines.planned.cpu.kernels.integer_simd import PRODUCT
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array, multiply
from warmbatch_worker.engines.planned.cpu.kernels.processor import CACHE_BYTES
from warmbatch_worker.engines.planned.cpu.kernels.simd import HADAMARD_SIZE, LANES
from warmbatch_worker.errors import not_finite

_ROWS_AT_ONCE = 1024  # Of a weight, while it is rounded.


def padded_weight(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    lacking = 0, whole_vectors(inputs) - inputs, 0, whole_vectors(outputs) - outputs
    return pad(weight, lacking) if any(lacking) else weight


def _packed(panels: Tensor, dtype: Any) -> Array:
    """Return a copy as `[panel, depth, lane]`, whatever the order within a panel is."""
    array = zeros((len(panels), panels[0].numel() // LANES, LANES), dtype)
    as_tensor(array).view(panels.shape).copy_(panels)
    return array


def _side_by_side(weight: Tensor, depths: int) -> Tensor:
    return weight.reshape(len(weight) // LANES, LANES, -1, depths).transpose(1, 2)


class FloatPanels:
    def __init__(self, weight: Tensor, arithmetic: Arithmetic) -> None:
        self._threads = arithmetic.threads
        # Most checkpoints are bfloat16. Held as such they give the same float32 results from half the memory traffic.
        narrow = weight.bfloat16()
        is_lossless = weight.dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
        weight = padded_weight(narrow if is_lossless else weight)
        if is_lossless and arithmetic.inputs == np.float32:
            halves = weight.reshape(len(weight) // LANES, 2, LANES // 2, -1).permute(0, 3, 2, 1)
            self._panels = _packed(halves, np.uint16).view(np.uint32)
        else:
            panels = _side_by_side(weight, arithmetic.depths_per_step)
            self._panels = _packed(panels, np.uint16 if is_lossless else np.float32)

    def multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        multiply(inputs, self._panels, out, accumulate, CACHE_BYTES, self._threads)


class Int8Weight(NamedTuple):
    values: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs]
    rotated: int = 0  # So many first inputs must be rotated before they meet these values.

    @classmethod
    def rounded(cls, weight: Tensor, arithmetic: Arithmetic) -> "Int8Weight":
        outputs, inputs = weight.shape
        rotated = inputs - inputs % HADAMARD_SIZE
        rounded = cls(torch.empty(outputs, inputs, dtype=torch.int8), torch.empty(outputs), rotated)
        for start in range(0, outputs, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values, scales = round_inputs(padded(weight[rows]), rotated, arithmetic)
            rounded.values[rows] = torch.from_numpy(values)[:, :inputs].short() - PRODUCT.zero
            rounded.scales[rows] = torch.from_numpy(scales)
        if not rounded.scales.isfinite().all():
            raise not_finite()
        return rounded


def round_inputs(inputs: Array, rotated: int, arithmetic: Arithmetic) -> tuple[Array, Array]:
    """Return the rows as `PRODUCT` takes them, and their scales. They are valid until the next call."""
    values = arithmetic.buffer("rounded", PRODUCT.input_type).take(*inputs.shape)
    scales = arithmetic.buffer("scales").take(len(inputs))
    scratch = arithmetic.buffer("rotated").take(arithmetic.threads, inputs.shape[1])
    round_rows(inputs, rotated, PRODUCT.zero, scratch, values, scales)
    return values, scales


class Int8Panels:
    def __init__(self, weight: Int8Weight, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._rotated = weight.rotated
        values = padded_weight(weight.values)
        self._panels = _packed(_side_by_side(values, PRODUCT.depths), np.int8)
        zero_sums = values.numpy().sum(1, dtype=np.int32) * np.int32(PRODUCT.zero)
        self._columns = np.stack([padded(weight.scales), zero_sums.view(np.float32)])

    def multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        arithmetic = self._arithmetic
        values, scales = round_inputs(inputs, self._rotated, arithmetic)
        sums = arithmetic.buffer("sums").take(arithmetic.threads, len(inputs), LANES)
        multiply_int8(values.view(np.int32), scales, self._panels, self._columns, sums, out, accumulate, CACHE_BYTES)
