"""Linear layers through oneDNN, which has kernels for AMX.

oneDNN promises neither a row's bits in any batch nor exact sums of bytes, and torch's operators for it are private. So
it gets only a few numbers of rows, and a shape of weights goes to it only if all of those pass a trial.
"""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, as_tensor
from warmbatch_worker.engines.planned.cpu.kernels.integer_simd import PRODUCT
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.panels import Int8Weight, padded_weight, round_inputs
from warmbatch_worker.errors import first_line

log = logging.getLogger(__name__)

_ROWS = (16, *range(32, 257, 32))  # A tile of AMX has 16.
_ZERO = 128  # It takes unsigned inputs.
_TRIAL_OUTPUTS = 61  # A trial's weight repeats after so many.

Product = Callable[[Tensor], Tensor]


class OneDnnFloats:
    """Its outputs are rounded to the weight's type."""

    def __init__(self, weight: Tensor) -> None:
        self._product = _prepacked(padded_weight(weight))

    def multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        _in_pieces(self._product, as_tensor(inputs), None, torch.from_numpy(out), accumulate)


class OneDnnInt8:
    def __init__(self, weight: Int8Weight, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._rotated = weight.rotated
        values = padded_weight(weight.values)
        scales = torch.nn.functional.pad(weight.scales, (0, len(values) - len(weight.scales)))
        self._product = _prepacked_int8(values, scales)

    def multiply(self, inputs: Array, out: Array, accumulate: bool) -> None:
        values, scales = map(torch.from_numpy, round_inputs(inputs, self._rotated, self._arithmetic))
        unsigned = values if PRODUCT.zero == _ZERO else (values.short() + _ZERO).byte()
        _in_pieces(self._product, unsigned, scales, torch.from_numpy(out), accumulate)


def _prepacked(weight: Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS[-1])
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, None, "none", [], "")


def _prepacked_int8(values: Tensor, scales: Tensor) -> Product:
    packed = torch.ops.onednn.qlinear_prepack(values.contiguous(), [_ROWS[-1], values.shape[1]])
    weight = packed, scales, torch.zeros(len(scales), dtype=torch.int64)
    output = 1.0, 0, torch.float32
    return lambda inputs: torch.ops.onednn.qlinear_pointwise(inputs, 1.0, _ZERO, *weight, None, *output, "none", [], "")


def _in_pieces(product: Product, inputs: Tensor, scales: Tensor | None, out: Tensor, accumulate: bool) -> None:
    for start in range(0, len(inputs), _ROWS[-1]):
        rows = slice(start, start + _ROWS[-1])
        count = len(inputs[rows])
        lacking = next(size for size in _ROWS if size >= count) - count
        result = product(torch.nn.functional.pad(inputs[rows], (0, 0, 0, lacking)) if lacking else inputs[rows])[:count]
        if scales is not None:
            result *= scales[rows, None]
        if accumulate:
            out[rows] += result
        else:
            out[rows] = result


@cache
def passes_trial(outputs: int, inputs: int, dtype: torch.dtype, threads: int) -> bool:
    """Return whether oneDNN may have the weights of this padded shape. It divides its work by the `threads`."""
    try:
        trial = _why_not_exact(outputs, inputs) if dtype == torch.int8 else _why_not_invariant(outputs, inputs, dtype)
    except (AttributeError, RuntimeError) as error:
        trial = first_line(error)
    if trial:
        log.info(f"Layers of {inputs:,} by {outputs:,} in {dtype} go without oneDNN, and so without AMX: {trial}.")
    return trial is None


def _why_not_exact(outputs: int, inputs: int) -> str | None:
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-128, 128, (_TRIAL_OUTPUTS, inputs), generator=generator, dtype=torch.int8)
    row = torch.randint(256, (inputs,), generator=generator, dtype=torch.uint8)
    repeats = torch.arange(outputs) % _TRIAL_OUTPUTS
    product = _prepacked_int8(values[repeats], torch.ones(outputs))
    exact = (values.double() @ (row.double() - _ZERO)).float()[repeats]
    is_exact = all((product(row.repeat(rows, 1)) == exact).all() for rows in _ROWS)
    return None if is_exact else "its sums are not exact"


def _why_not_invariant(outputs: int, inputs: int, dtype: torch.dtype) -> str | None:
    """The products cancel in pairs, so that all that is left is the rounding, which shows the order of the sum."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(inputs, generator=generator)
    weights = torch.randn(_TRIAL_OUTPUTS, inputs // 2, generator=generator).repeat(1, 2)[:, order].to(dtype)
    half = torch.randn(inputs // 2, generator=generator)
    row = torch.cat([half, -half])[order].to(dtype)
    product = _prepacked(weights[torch.arange(outputs) % _TRIAL_OUTPUTS])
    first = product(row.repeat(_ROWS[0], 1))[0]
    if not first.abs().max() < 1e-6 * inputs:
        return "its sums are wrong, or are rounded to fewer than 32 bits"
    is_invariant = all((product(row.repeat(rows, 1)) == first).all() for rows in _ROWS)
    return None if is_invariant else "a row's bits depend on the batch"
