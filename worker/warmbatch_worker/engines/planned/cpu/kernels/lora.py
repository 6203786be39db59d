"""Adds each token's LoRA adapter to a linear layer's outputs."""

from numba import prange

from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array, multiply_panel
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES, advance, fma, load, splat, start_of, sum_of


@kernel
def add_lora(
    inputs: Array, runs: Array, downs: Array, ranks: Array, ups: Array, reaches: Array, low: Array, out: Array
) -> None:
    for run in prange(len(runs)):
        begin, end, number = runs[run, 0], runs[run, 1], runs[run, 2]
        if number < len(ranks):
            _shrink(inputs, begin, end, downs, ranks[number, 0], ranks[number, 1], low)
            _expand(low, begin, end, ups, reaches, number, out)


@helper
def _shrink(inputs: Array, begin: int, end: int, downs: Array, first: int, count: int, low: Array) -> None:
    """Project tokens down to the adapter's rank. It uses dot products, as a rank is much narrower than a panel."""
    width = downs.shape[1]
    for rank in range(count):
        weights = advance(start_of(downs), (first + rank) * width)
        for token in range(begin, end):
            values, total = advance(start_of(inputs), token * inputs.shape[1]), splat(0.0)
            for at in range(0, width, LANES):
                total = fma(load(values, at), load(weights, at), total)
            low[token, rank] = sum_of(total)


@helper
def _expand(low: Array, begin: int, end: int, ups: Array, reaches: Array, number: int, out: Array) -> None:
    """Project tokens up from the adapter's rank, and add the result to `out`."""
    for column in range(reaches.shape[1]):
        depth = reaches[number, column, 2]
        if depth:
            source = advance(start_of(low), begin * low.shape[1] + reaches[number, column, 1])
            panel = advance(start_of(ups), reaches[number, column, 0] * LANES)
            target = advance(start_of(out), begin * out.shape[1] + column * LANES)
            upcoming = advance(panel, depth * LANES)
            multiply_panel(source, low.shape[1], end - begin, panel, depth, target, out.shape[1], True, upcoming, depth)
