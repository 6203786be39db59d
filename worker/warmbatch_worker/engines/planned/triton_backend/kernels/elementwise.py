"""A layer's norms, rotation and activation. Each reads its input once, computes in float32 and rounds once.

Where a function is given an `fp8_scale`, it divides its result by that and returns it in FP8, for the next product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmbatch_worker.engines.input_rounding import SMALLEST_SCALE
from warmbatch_worker.engines.planned.triton_backend.card import power_of_two
from warmbatch_worker.engines.planned.triton_backend.kernels import fp8

_PART = 1024  # The values that one program takes, where they are independent.


class Norm(NamedTuple):
    """An RMS norm, which multiplies by `offset + weight`."""

    weight: Tensor | None
    epsilon: float = 0.0
    offset: float = 0.0


def normalize(states: Tensor, norm: Norm, fp8_scale: Tensor | None = None) -> Tensor:
    """`states` is `[tokens, size]`, and contiguous."""
    tokens, size = states.shape
    out = _empty(states, size, fp8_scale)
    width = power_of_two(size)
    _normalize[(tokens,)](states, out, fp8_scale, *norm, SIZE=size, WIDTH=width, num_warps=8 if width > 2048 else 4)
    return _as_result(out)


def rotate(states: Tensor, cos: Tensor, sin: Tensor, query_heads: int, query_norm: Norm, key_norm: Norm) -> Tensor:
    """Return the queries and keys with the rotary embedding, after any norm of each head.

    `states` is `[tokens, heads, size]`, and has the queries' heads first. `cos` and `sin` are `[tokens, rotated]`, and
    cover the start of a head.
    """
    tokens, heads, size = states.shape
    out = states.new_empty(tokens, heads, size)
    _rotate[(tokens, triton.cdiv(heads, 8))](
        states,
        states.stride(0),
        out,
        cos,
        sin,
        query_norm.weight,
        *key_norm,
        QUERY_HEADS=query_heads,
        HEADS=heads,
        SIZE=size,
        ROTATED=cos.shape[1],
        LINES=8,
        WIDTH=power_of_two(size),
    )
    return out


def activate(gate_and_up: Tensor, is_gelu: bool, fp8_scale: Tensor | None = None) -> Tensor:
    """Return the activation of each row's first half times its second half. It is SiLU, or GELU in its tanh form."""
    size = gate_and_up.shape[1] // 2
    out = _empty(gate_and_up, size, fp8_scale)
    _activate[(len(out), triton.cdiv(size, _PART))](gate_and_up, out, fp8_scale, IS_GELU=is_gelu, SIZE=size, PART=_PART)
    return _as_result(out)


def quantize(states: Tensor, fp8_scale: Tensor) -> Tensor:
    size = states.shape[1]
    out = _empty(states, size, fp8_scale)
    _quantize[(len(out), triton.cdiv(size, _PART))](states, out, fp8_scale, SIZE=size, PART=_PART)
    return _as_result(out)


def quantize_groups(states: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """Return contiguous `[tokens, size]` in FP8, and the scales, `[tokens, groups]`, at which it fills the range."""
    tokens, size = states.shape
    out = states.new_empty(tokens, size, dtype=torch.uint8)
    scales = states.new_empty(tokens, size // group_size, dtype=torch.float32)
    width = power_of_two(group_size)
    lines = max(1, _PART // width)
    _quantize_groups[(triton.cdiv(scales.numel(), lines),)](
        states,
        out,
        scales,
        scales.numel(),
        SMALLEST=SMALLEST_SCALE,
        SIZE=group_size,
        LINES=lines,
        WIDTH=width,
        num_warps=8 if width > 2048 else 4,
    )
    return _as_result(out), scales


def _empty(like: Tensor, size: int, fp8_scale: Tensor | None) -> Tensor:
    return like.new_empty(len(like), size, dtype=like.dtype if fp8_scale is None else torch.uint8)


def _as_result(out: Tensor) -> Tensor:
    return out.view(torch.float8_e4m3fn) if out.dtype == torch.uint8 else out


@triton.jit
def _store(cells: tl.tensor, values: tl.tensor, mask: tl.tensor, fp8_scale: tl.tensor) -> None:
    if fp8_scale is not None:
        values /= tl.load(fp8_scale)
    tl.store(cells, fp8.stored_form(values, cells), mask)


@triton.jit
def _normalize(
    states: tl.tensor,
    out: tl.tensor,
    fp8_scale: tl.tensor,
    weight: tl.tensor,
    epsilon: float,
    offset: float,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, WIDTH)
    mask = columns < SIZE
    cells = tl.program_id(0).to(tl.int64) * SIZE + columns
    values = tl.load(states + cells, mask, other=0.0).to(tl.float32)
    factors = tl.load(weight + columns, mask).to(tl.float32) + offset
    _store(out + cells, values * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon) * factors, mask, fp8_scale)


@triton.jit
def _rotate(
    states: tl.tensor,
    token_stride: int,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    epsilon: float,
    offset: float,
    QUERY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATED: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * LINES + tl.arange(0, LINES))[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (head < HEADS) & (columns < SIZE)
    is_rotated = columns < ROTATED
    partners = (columns + ROTATED // 2) % ROTATED
    heads = states + token * token_stride + head * SIZE
    own = tl.load(heads + columns, mask, other=0.0).to(tl.float32)
    other = tl.load(heads + partners, mask & is_rotated, other=0.0).to(tl.float32)
    if query_weight is not None:
        size = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + epsilon)
        own *= size * (_either(query_weight, key_weight, columns, head < QUERY_HEADS, SIZE) + offset)
        other *= size * (_either(query_weight, key_weight, partners, head < QUERY_HEADS, SIZE) + offset)
    cosines = tl.load(cos + token * ROTATED + columns, is_rotated, other=1.0).to(tl.float32)
    sines = tl.load(sin + token * ROTATED + columns, is_rotated, other=0.0).to(tl.float32)
    result = own * cosines + other * tl.where(columns < ROTATED // 2, -sines, sines)
    tl.store(out + (token * HEADS + head) * SIZE + columns, result.to(out.dtype.element_ty), mask)


@triton.jit
def _either(first: tl.tensor, second: tl.tensor, at: tl.tensor, is_first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.where(is_first, tl.load(first + at, at < SIZE), tl.load(second + at, at < SIZE)).to(tl.float32)


@triton.jit
def _activate(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    fp8_scale: tl.tensor,
    IS_GELU: tl.constexpr,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * SIZE
    columns = tl.program_id(1) * PART + tl.arange(0, PART)
    mask = columns < SIZE
    gate = tl.load(gate_and_up + 2 * start + columns, mask).to(tl.float32)
    up = tl.load(gate_and_up + 2 * start + SIZE + columns, mask).to(tl.float32)
    # GELU's `(1 + tanh(x)) / 2` is `sigmoid(2 * x)`.
    argument = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    _store(out + start + columns, gate * tl.sigmoid(argument) * up, mask, fp8_scale)


@triton.jit
def _quantize(states: tl.tensor, out: tl.tensor, fp8_scale: tl.tensor, SIZE: tl.constexpr, PART: tl.constexpr) -> None:
    columns = tl.program_id(1) * PART + tl.arange(0, PART)
    cells = tl.program_id(0).to(tl.int64) * SIZE + columns
    _store(out + cells, tl.load(states + cells, columns < SIZE).to(tl.float32), columns < SIZE, fp8_scale)


@triton.jit(do_not_specialize=["count"])
def _quantize_groups(
    states: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: int,
    SMALLEST: tl.constexpr,
    SIZE: tl.constexpr,
    LINES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    columns = tl.arange(0, WIDTH)[None, :]
    mask = (groups[:, None] < count) & (columns < SIZE)
    cells = groups[:, None] * SIZE + columns
    values = tl.load(states + cells, mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1) / 448.0, SMALLEST)
    tl.store(scales + groups, scale, groups < count)
    tl.store(out + cells, fp8.encode(values / scale[:, None]), mask)
