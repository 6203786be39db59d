"""Writes a step's keys and values into one layer's cache, and then makes the copies of partly shared blocks."""

import triton
import triton.language as tl
from torch import Tensor

from warmbatch_worker.engines.planned.triton_backend.card import Card, power_of_two
from warmbatch_worker.engines.planned.triton_backend.inputs import StepParts
from warmbatch_worker.engines.planned.triton_backend.kernels import fp8

_COPY_PROGRAMS = 4  # For each processor. They take the slots in turn, and most steps have none.


def update_cache(cache: Tensor, key: Tensor, value: Tensor, step: StepParts, card: Card) -> None:
    """`cache` is `[slots, 2, kv_heads, size]`, and the others are `[tokens, kv_heads, size]`."""
    tokens, kv_heads, head_size = key.shape
    size = kv_heads * head_size
    _write[(tokens,)](
        cache,
        key,
        *key.stride()[:2],
        value,
        *value.stride()[:2],
        step.slots,
        HEAD_SIZE=head_size,
        SIZE=size,
        WIDTH=power_of_two(size),
    )
    _copy[(_COPY_PROGRAMS * card.processors,)](cache, step.copies, SIZE=2 * size, WIDTH=power_of_two(2 * size))


@triton.jit
def _write(
    cache: tl.tensor,
    key: tl.tensor,
    key_token_stride: int,
    key_head_stride: int,
    value: tl.tensor,
    value_token_stride: int,
    value_head_stride: int,
    slots: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    slot = tl.load(slots + token).to(tl.int64) - 1
    cells = tl.arange(0, WIDTH)
    head = cells // HEAD_SIZE
    column = cells % HEAD_SIZE
    mask = (cells < SIZE) & (slot >= 0)
    keys = tl.load(key + token * key_token_stride + head * key_head_stride + column, mask)
    values = tl.load(value + token * value_token_stride + head * value_head_stride + column, mask)
    tl.store(cache + slot * 2 * SIZE + cells, fp8.stored_form(keys, cache), mask)
    tl.store(cache + (slot * 2 + 1) * SIZE + cells, fp8.stored_form(values, cache), mask)


@triton.jit
def _copy(cache: tl.tensor, copies: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """No source is also a target, so the order does not matter."""
    cells = tl.arange(0, WIDTH)
    for number in range(tl.program_id(0), tl.load(copies), tl.num_programs(0)):
        target = tl.load(copies + 1 + 2 * number).to(tl.int64)
        source = tl.load(copies + 2 + 2 * number).to(tl.int64)
        tl.store(cache + target * SIZE + cells, tl.load(cache + source * SIZE + cells, cells < SIZE), cells < SIZE)
