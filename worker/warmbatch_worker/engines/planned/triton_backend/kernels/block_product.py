"""Multiplies FP8 inputs by FP8 weights, where both have a scale for each group of inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 64  # One size for any number of tokens, so that nothing compiles during a job.
_OUTPUTS = 128


def multiply_blocks(
    rounded: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The scales are `[tokens, groups]` and `[outputs, groups]`. All tensors must be contiguous."""
    tokens, inputs = rounded.shape
    outputs = len(weight)
    out = rounded.new_empty(tokens, outputs, dtype=dtype)
    # Neighbouring programs take the same weights, which then come from the card's cache.
    _multiply_blocks[(triton.cdiv(tokens, _TOKENS), triton.cdiv(outputs, _OUTPUTS))](
        rounded,
        scales,
        weight,
        weight_scales,
        bias,
        out,
        tokens,
        OUTPUTS=outputs,
        GROUPS=scales.shape[1],
        GROUP_SIZE=inputs // scales.shape[1],
        LINES=_TOKENS,
        COLUMNS=_OUTPUTS,
        num_stages=3,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _multiply_blocks(
    rounded: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    lines = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    # Past the end, the last token or output is read again, and its result is not stored.
    line_groups = tl.minimum(lines, tokens - 1) * GROUPS
    column_groups = tl.minimum(columns, OUTPUTS - 1) * GROUPS
    within = tl.arange(0, GROUP_SIZE)
    total = tl.zeros((LINES, COLUMNS), tl.float32)
    for group in range(GROUPS):
        left = tl.load(rounded + (line_groups[:, None] + group) * GROUP_SIZE + within[None, :])
        right = tl.load(weight + (column_groups[None, :] + group) * GROUP_SIZE + within[:, None])
        line_scales = tl.load(scales + line_groups + group)
        column_scales = tl.load(weight_scales + column_groups + group)
        total += tl.dot(left, right) * line_scales[:, None] * column_scales[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < OUTPUTS).to(tl.float32)[None, :]
    mask = (lines[:, None] < tokens) & (columns[None, :] < OUTPUTS)
    tl.store(out + lines[:, None] * OUTPUTS + columns[None, :], total.to(out.dtype.element_ty), mask)
