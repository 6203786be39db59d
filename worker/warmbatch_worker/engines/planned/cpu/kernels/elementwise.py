"""The kernels between the matrix products. Rows are padded with zeros to whole vectors."""

import math

import numpy as np
from numba import prange

from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    advance,
    fma,
    load,
    low_bits_as_exponent,
    splat,
    start_of,
    store,
    sum_of,
    where_less,
)

# SiLU and the tanh form of GELU are both x * sigmoid(a * x + b * x^3). These are a and b.
SILU = (1.0, 0.0)
GELU_TANH = (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715)

_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves the nearest integer, with float32's exponent bias, in the low bits.


@inline
def exp(x: Vector) -> Vector:
    """Return e^x within about one unit in the last place, for x up to 80.

    Below -60 it is exactly 0, which keeps denormals away.
    """
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    twos = shifted - _ROUNDER
    rest = fma(twos, 0.693359375 - math.log(2), fma(twos, -0.693359375, x))  # ln 2 in two parts, the first exact.
    series = fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24)
    series = fma(fma(fma(fma(series, rest, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    return where_less(x, -60.0, 0.0, series * low_bits_as_exponent(shifted))


@inline
def rough_exp(x: Vector) -> Vector:
    """Return e^x within 0.01%, for results that are rounded to bfloat16 anyway."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    rest = fma(shifted - _ROUNDER, -math.log(2), x)
    series = fma(fma(fma(fma(rest, 1 / 24, 1 / 6), rest, 0.5), rest, 1.0), rest, 1.0)
    return where_less(x, -60.0, 0.0, series * low_bits_as_exponent(shifted))


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(where_less(x, -80.0, 80.0, 0.0 - x)))


@inline
def _activation(x: Vector, linear: float, cubic: float) -> Vector:
    return x * sigmoid(x * fma(x * x, cubic, linear))


@kernel
def activate(values: Array, linear: float, cubic: float) -> None:
    """Apply the activation in place to a flat array."""
    for vector in prange(len(values) // LANES):
        store(start_of(values), vector * LANES, _activation(load(start_of(values), vector * LANES), linear, cubic))


@kernel
def gate(gates_and_ups: Array, linear: float, cubic: float, out: Array) -> None:
    """Write the activation of each row's first half, times its second half."""
    width = out.shape[1]
    for row in prange(len(out)):
        source, target = advance(start_of(gates_and_ups), 2 * row * width), advance(start_of(out), row * width)
        for at in range(0, width, LANES):
            store(target, at, _activation(load(source, at), linear, cubic) * load(source, width + at))


@kernel
def rms_norm(states: Array, weight: Array, true_width: int, epsilon: float, out: Array) -> None:
    width = out.shape[1]
    for row in prange(len(out)):
        source, target = advance(start_of(states), row * width), advance(start_of(out), row * width)
        scale = 1 / math.sqrt(_sum_of_squares(source, width) / true_width + epsilon)
        for at in range(0, width, LANES):
            store(target, at, load(source, at) * scale * load(start_of(weight), at))


@helper
def _sum_of_squares(values: Pointer, count: int) -> float:
    squares = splat(0.0)
    for at in range(0, count, LANES):
        squares = fma(load(values, at), load(values, at), squares)
    return sum_of(squares)


@kernel
def rotate(qkv: Array, heads: int, norms: Array, epsilon: float, positions: Array, cos: Array, sin: Array) -> None:
    """Apply the rotary embedding in place to each row's first `heads` heads, after `norms[head]` if given."""
    size = cos.shape[1]
    for row in prange(len(qkv)):
        angles = positions[row] * size
        for head in range(heads):
            values = advance(start_of(qkv), row * qkv.shape[1] + head * size)
            if len(norms):
                _normalize_head(values, advance(start_of(norms), head * size), size, epsilon)
            _rotate_head(values, advance(start_of(cos), angles), advance(start_of(sin), angles), size // 2)


@helper
def _normalize_head(values: Pointer, weight: Pointer, size: int, epsilon: float) -> None:
    squares = 0.0
    for at in range(size):
        squares += values[at] * values[at]
    scale = np.float32(1 / math.sqrt(squares / size + epsilon))
    for at in range(size):
        values[at] = values[at] * scale * weight[at]


@helper
def _rotate_head(values: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    for at in range(half):
        first, second = values[at], values[half + at]
        values[at] = first * cos[at] - second * sin[at]
        values[half + at] = second * cos[at] + first * sin[at]
