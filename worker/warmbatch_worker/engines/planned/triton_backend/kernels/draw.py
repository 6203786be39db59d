"""Draws a token from each row of logits, as `operations.draw` does, but in one kernel and without a sort.

A row without cuts is read once. `top_k` and `top_p` each become a floor on the logits, which is searched for four bits
at a time, in a further pass for each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmbatch_worker.engines.planned.triton_backend.card import power_of_two
from warmbatch_worker.engines.sampler import SamplingArgs

_PART = 4096  # The logits that are taken at a time.
_SEARCH_PART = 512  # The same, while each is compared with 16 floors.
_ARGS = tl.constexpr(len(SamplingArgs._fields))
_LOWEST_KEY = tl.constexpr(-(2**31))  # No value is below it, not even a NaN.


def draw(logits: Tensor, row_args: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return which rows are finite, and each row's token or -1. Both are `[rows, 1]`, in float32.

    `row_args` has each row's `SamplingArgs`. Without it, all rows are greedy.
    """
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, 2, dtype=torch.float32)
    part = min(_PART, power_of_two(vocabulary))
    _draw[(rows,)](
        logits,
        logits.stride(0),
        row_args,
        out,
        VOCABULARY=vocabulary,
        PART=part,
        PARTS=power_of_two(triton.cdiv(vocabulary, part)),
        SEARCH_PART=min(_SEARCH_PART, part),
        DIGITS=4 if logits.dtype == torch.bfloat16 else 8,  # Its other bits are all zero.
        num_warps=8,
    )
    return out[:, :1], out[:, 1:]


@triton.jit
def _draw(
    logits: tl.tensor,
    row_stride: int,
    row_args: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
    SEARCH_PART: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    temperature = 0.0
    if row_args is not None:
        temperature = tl.load(row_args + row * _ARGS)
    sharpness = 1 / tl.where(temperature > 0, temperature, 1.0)
    floor = tl.full([], _LOWEST_KEY, tl.int32)
    peaks, masses = _weigh_parts(logits, sharpness, floor, VOCABULARY, PART, PARTS)
    peak, part = tl.max(peaks, 0, return_indices=True)
    total = tl.sum(masses)
    is_finite = (total == total) & (peak < float("inf"))
    token = part * PART + tl.argmax(_load(logits, part, VOCABULARY, PART), 0)
    has_token = is_finite & (peak > -float("inf"))
    if row_args is not None:  # noqa: SIM102 (the compiler decides this one, and the card the next)
        if has_token & (temperature > 0):
            top_k, top_p, min_p, uniform = _read_cuts(row_args + row * _ARGS)
            if top_k > 0:
                floor = _search(logits, peak, 0.0, top_k, VOCABULARY, SEARCH_PART, DIGITS)
                peaks, masses = _weigh_parts(logits, sharpness, floor, VOCABULARY, PART, PARTS)
            if top_p < 1:
                wanted = top_p * tl.sum(masses * _weights(peaks, peak, sharpness))
                floor = tl.maximum(floor, _search(logits, peak, sharpness, wanted, VOCABULARY, SEARCH_PART, DIGITS))
            if min_p > 0:
                floor = tl.maximum(floor, _key(peak + temperature * tl.minimum(tl.log(min_p), 0.0)))
            if (top_p < 1) | (min_p > 0):
                peaks, masses = _weigh_parts(logits, sharpness, floor, VOCABULARY, PART, PARTS)
            masses *= _weights(peaks, peak, sharpness)
            target = uniform * tl.sum(masses)
            part = _first_to_reach(masses, target)
            target -= tl.sum(tl.where(tl.arange(0, PARTS) < part, masses, 0.0))
            values = _load(logits, part, VOCABULARY, PART)
            weights = tl.where(_key(values) >= floor, _weights(values, peak, sharpness), 0.0)
            token = part * PART + _first_to_reach(weights, target)
    tl.store(out + 2 * row, is_finite.to(tl.float32))
    tl.store(out + 2 * row + 1, tl.where(has_token, token, -1).to(tl.float32))


@triton.jit
def _read_cuts(args: tl.tensor) -> tl.tensor:
    """Return the fields of `SamplingArgs` that follow the temperature."""
    return tl.load(args + 1), tl.load(args + 2), tl.load(args + 3), tl.load(args + 4)


@triton.jit
def _load(logits: tl.tensor, part: int, VOCABULARY: tl.constexpr, PART: tl.constexpr) -> tl.tensor:
    tokens = part * PART + tl.arange(0, PART)
    return tl.load(logits + tokens, tokens < VOCABULARY, other=-float("inf")).to(tl.float32)


@triton.jit
def _weights(values: tl.tensor, peak: float, sharpness: float) -> tl.tensor:
    """Return each value's weight, where that of the peak is 1. A NaN stays one."""
    return tl.where(values == -float("inf"), 0.0, tl.exp((values - peak) * sharpness))


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Return integers that are in the same order as the values."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _weigh_parts(
    logits: tl.tensor, sharpness: float, floor: int, VOCABULARY: tl.constexpr, PART: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """Return each part's highest logit, and the sum of its weights from the floor up, measured against that logit."""
    peaks = tl.full([PARTS], -float("inf"), tl.float32)
    masses = tl.zeros([PARTS], tl.float32)
    for part in tl.range(tl.cdiv(VOCABULARY, PART), num_stages=3):
        values = _load(logits, part, VOCABULARY, PART)
        peak = tl.max(values)
        mass = tl.sum(tl.where(_key(values) >= floor, _weights(values, peak, sharpness), 0.0))
        peaks = tl.where(tl.arange(0, PARTS) == part, peak, peaks)
        masses = tl.where(tl.arange(0, PARTS) == part, mass, masses)
    return peaks, masses


@triton.jit
def _search(
    logits: tl.tensor,
    peak: float,
    sharpness: float,
    wanted: float,
    VOCABULARY: tl.constexpr,
    PART: tl.constexpr,
    DIGITS: tl.constexpr,
) -> tl.tensor:
    """Return the highest key from which on the weights add up to `wanted`. Without sharpness, each token weighs 1."""
    floor = tl.full([], _LOWEST_KEY, tl.int32)
    for digit in range(DIGITS):
        step = tl.full([], 1 << 28, tl.int64) >> (4 * digit)
        floors = (floor + tl.arange(0, 16) * step).to(tl.int32)
        masses = tl.zeros([16, PART], tl.float32)
        for part in tl.range(tl.cdiv(VOCABULARY, PART), num_stages=3):
            tokens = part * PART + tl.arange(0, PART)[None, :]  # In this shape, each thread has all the floors.
            values = tl.load(logits + tokens, tokens < VOCABULARY, other=-float("inf")).to(tl.float32)
            masses += tl.where(_key(values) >= floors[:, None], _weights(values, peak, sharpness), 0.0)
        totals = tl.sum(masses, 1)
        floor = tl.max(tl.where((totals >= wanted) & (totals > 0), floors, floor))
    return floor


@triton.jit
def _first_to_reach(weights: tl.tensor, target: float) -> tl.tensor:
    """Return the first place with a weight at which the running sum reaches `target`, or else the last such."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) >= target), places, last))
