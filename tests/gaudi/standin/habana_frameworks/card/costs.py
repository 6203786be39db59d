"""The bytes that an operation reads and writes, and its matrix arithmetic.

Each operation is counted alone. The graph compiler fuses some of them, which would move fewer bytes.
"""

import functools
import math
from typing import NamedTuple

import torch

from habana_frameworks.card.tensors import META

_GATHERS = {"embedding", "gather", "index", "index_select", "take"}
_OVERWRITES = {"bernoulli_", "copy_", "exponential_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_ACCUMULATES = {"index_add_", "scatter_add_", "scatter_reduce_"}


def _product(result, left, *_):
    return 2 * result.numel() * left.shape[-1]


def _added_product(result, _, left, *__):
    return _product(result, left)


# Each takes the result and the positional arguments as meta tensors. `kernel` adds to it.
FLOPS = dict.fromkeys(["_scaled_mm", "bmm", "dot", "linear", "matmul", "mm", "mv"], _product)
FLOPS |= dict.fromkeys(["addmm", "addmv", "baddbmm"], _added_product)


class Cost(NamedTuple):
    read: list[int]  # For each input.
    written: list[int]  # For each input, and then each new tensor.
    flops: int


@functools.lru_cache(maxsize=2**16)
def cost_of(call, outputs):
    sizes = [layout.distinct_bytes for layout in call.layouts]
    made = [layout.distinct_bytes for layout in outputs]
    read = [0 if index in call.outs else size for index, size in enumerate(sizes)]
    written = [size if index in call.written else 0 for index, size in enumerate(sizes)]
    arguments, _ = call.bind([layout.on_meta() for layout in call.layouts], META)
    if call.name in _GATHERS:
        read[0] = sum(made) + sum(written)
    elif call.name in _OVERWRITES:
        read[0] = 0
    elif (elements := _scattered_elements(call.name, arguments)) is not None:
        written[0] = elements * arguments[0].itemsize
        accumulates = call.name in _ACCUMULATES or (call.name == "index_put_" and any(arguments[3:]))
        read[0] = written[0] if accumulates else 0
    flops = FLOPS[call.name](call.on_meta[1], *arguments) if call.name in FLOPS else 0
    return Cost(read, written + made, flops)


def _scattered_elements(name, arguments):
    """Return how many elements an indexed write in place touches, or None for any other operation."""
    if name in ("index_add_", "index_copy_", "index_fill_"):
        target, dimension, index = arguments[:3]
        return target.numel() // target.shape[dimension] * index.numel()
    if name in ("scatter_", "scatter_add_", "scatter_reduce_"):
        return arguments[2].numel()
    if name == "index_put_":
        target, indices = arguments[:2]
        if any(index is not None and index.dtype is torch.bool for index in indices):
            return target.numel()
        return math.prod(torch.ops.aten.index(target, indices).shape)
    return None
