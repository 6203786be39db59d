"""Samples tokens without sorting the vocabulary: `top_k` and `top_p` each come down to a floor on a token's weight."""

import math

import numpy as np
from numba import prange

from warmbatch_worker.engines.planned.cpu.kernels.elementwise import exp
from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import (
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
_USUAL_WEIGHT = 1e-6  # Nearly every vector holds one so large.


@kernel
def sample_tokens(logits: Array, row_args: Array, places: Array, tokens: Array) -> None:
    """Write a token for each row to `tokens`. Each row of `row_args` is a `SamplingArgs`.

    The rows of `logits` must be padded with minus infinity, and are overwritten.
    """
    width = logits.shape[1]
    for row in prange(len(logits)):
        values, own = advance(start_of(logits), row * width), advance(start_of(places), row * places.shape[1])
        tokens[row] = _sample_row(values, width, own, advance(start_of(row_args), row * row_args.shape[1]))


@helper
def _sample_row(values: Pointer, width: int, places: Pointer, args: Pointer) -> int:
    """Return one row's token, or -1 if all are ruled out. `places` is room for a number for each vector."""
    temperature, top_k, top_p, min_p, uniform = args[0], args[1], args[2], args[3], args[4]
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
        places[at // LANES] = at
    floor, vectors = _SMALLEST_WEIGHT, width // LANES
    if top_k:
        floor, vectors = _highest_floor(values, places, vectors, floor, top_k, True)
    if top_p < 1:
        wanted = top_p * _above(values, places, vectors, floor, False)
        floor, vectors = _highest_floor(values, places, vectors, floor, wanted, False)
    floor = max(floor, min_p)
    return _walk(values, places, vectors, floor, uniform * _above(values, places, vectors, floor, False))


@helper
def _first_index(values: Pointer, width: int, value: float) -> int:
    for start in range(0, width, LANES):
        if max_of(load(values, start)) == value:
            for at in range(start, start + LANES):
                if values[at] == value:
                    return at
    return -1


@helper
def _narrow(weights: Pointer, places: Pointer, vectors: int, floor: float) -> int:
    """Keep the places of the vectors that reach `floor`, and return their number. The others add nothing to a sum."""
    kept = 0
    for number in range(vectors):
        places[kept] = places[number]
        kept += max_of(load(weights, places[number])) >= np.float32(floor)
    return kept


@helper
def _above(weights: Pointer, places: Pointer, vectors: int, floor: float, count: bool) -> float:
    """Return the sum of the weights from `floor` up, or with `count` their number."""
    total = splat(0.0)
    for number in range(vectors):
        weight = load(weights, places[number])
        total = total + where_less(weight, floor, 0.0, splat(1.0) if count else weight)
    return sum_of(total)


@helper
def _highest_floor(
    weights: Pointer, places: Pointer, vectors: int, low: float, wanted: float, count: bool
) -> tuple[float, int]:
    """Bisect for the highest floor that keeps `wanted`. The largest weight is 1, and always kept."""
    high, narrowed_at = 1 + 2.0**-23, _USUAL_WEIGHT
    while True:
        middle = np.float32(math.sqrt(low * high))
        if not np.float32(low) < middle < high:
            return low, vectors
        if _above(weights, places, vectors, float(middle), count) >= wanted:
            low = float(middle)
            if low > 2 * narrowed_at:
                vectors, narrowed_at = _narrow(weights, places, vectors, low), low
        else:
            high = float(middle)


@helper
def _walk(weights: Pointer, places: Pointer, vectors: int, floor: float, target: float) -> int:
    """Return the token at which the running sum of kept weights passes `target`.

    If rounding makes the sum fall short, return the last token that is kept.
    """
    start, before, passed = 0, 0.0, 0.0
    for number in range(vectors):
        weight = load(weights, places[number])
        mass = sum_of(where_less(weight, floor, 0.0, weight))
        if mass:
            start, before = places[number], passed
            passed += mass
            if passed > target:
                break
    token = -1
    for at in range(start, start + LANES):
        if weights[at] >= np.float32(floor) and before <= target:
            token = at
            before += weights[at]
    return token
