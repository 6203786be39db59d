"""Picks tokens without sorting the vocabulary: `top_k` and `top_p` each come down to a floor on a token's weight."""

import math

import numpy as np
from numba import prange

from warmbatch_worker.engines.planned.cpu.elementwise import exp
from warmbatch_worker.engines.planned.cpu.jit import helper, kernel
from warmbatch_worker.engines.planned.cpu.matmul import Array
from warmbatch_worker.engines.planned.cpu.simd import (
    LANES,
    Pointer,
    advance,
    load,
    max_of,
    maximum,
    splat,
    start_of,
    store,
    sum_of,
    where_less,
)

_SMALLEST_WEIGHT = 1e-27  # Below all that `exp` returns, but for zero.


@kernel
def draw_tokens(logits: Array, draws: Array, tokens: Array) -> None:
    """Rows of `logits` are padded with minus infinity, and get overwritten. Rows of `draws` are `Draw`s."""
    width = logits.shape[1]
    for row in prange(len(logits)):
        values = advance(start_of(logits), row * width)
        tokens[row] = _draw(values, width, draws[row, 0], draws[row, 1], draws[row, 2], draws[row, 3], draws[row, 4])


@helper
def _draw(
    values: Pointer, width: int, temperature: float, top_k: float, top_p: float, min_p: float, uniform: float
) -> int:
    largest = splat(-np.inf)
    for at in range(0, width, LANES):
        largest = maximum(largest, load(values, at))
    peak = max_of(largest)
    if peak == -np.inf:
        return -1
    if not temperature:
        return _first_index(values, width, peak)
    for at in range(0, width, LANES):
        store(values, at, exp((load(values, at) - peak) * (1 / temperature)))
    floor = _SMALLEST_WEIGHT
    if top_k:
        floor = _highest_floor(values, width, floor, top_k, True)
    if top_p < 1:
        floor = _highest_floor(values, width, floor, top_p * _above(values, width, floor, False), False)
    floor = max(floor, min_p)
    return _walk(values, width, floor, uniform * _above(values, width, floor, False))


@helper
def _first_index(values: Pointer, width: int, value: float) -> int:
    for start in range(0, width, LANES):
        if max_of(load(values, start)) == value:
            for at in range(start, start + LANES):
                if values[at] == value:
                    return at
    return -1


@helper
def _above(weights: Pointer, width: int, floor: float, count: bool) -> float:
    """The sum, or the number, of the weights from `floor` up."""
    total = splat(0.0)
    for at in range(0, width, LANES):
        weight = load(weights, at)
        total = total + where_less(weight, floor, 0.0, splat(1.0) if count else weight)
    return sum_of(total)


@helper
def _highest_floor(weights: Pointer, width: int, low: float, wanted: float, count: bool) -> float:
    """Bisect for the highest floor that keeps `wanted`. The largest weight is 1, and always kept."""
    high = 1 + 2.0**-23
    while True:
        middle = np.float32(math.sqrt(low * high))
        if not np.float32(low) < middle < high:
            return low
        if _above(weights, width, float(middle), count) >= wanted:
            low = float(middle)
        else:
            high = float(middle)


@helper
def _walk(weights: Pointer, width: int, floor: float, target: float) -> int:
    """The token at which the running sum of kept weights passes `target`, or the last one if rounding falls short."""
    start, before, passed = 0, 0.0, 0.0
    for at in range(0, width, LANES):
        weight = load(weights, at)
        mass = sum_of(where_less(weight, floor, 0.0, weight))
        if mass:
            start, before = at, passed
            passed += mass
            if passed > target:
                break
    token = -1
    for at in range(start, start + LANES):
        if weights[at] >= np.float32(floor) and before <= target:
            token = at
            before += weights[at]
    return token
