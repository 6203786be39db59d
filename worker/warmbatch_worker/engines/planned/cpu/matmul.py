"""Matrix products. Linear layers and both halves of attention are made of the one tile here.

The right-hand matrix is stored in panels of `LANES` columns, `[panel, depth, lane]`, which a tile reads front to back.
For bfloat16 inputs two neighbouring depths sit side by side: `[panel, depth / 2, lane, 2]`.
"""

from typing import Any

from numba import prange
from numpy.typing import NDArray

from warmbatch_worker.engines.planned.cpu.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.simd import (
    LANES,
    Pointer,
    advance,
    element_bytes,
    load,
    multiply_add,
    prefetch,
    splat,
    start_of,
    store,
)

Array = NDArray[Any]

TILE_ROWS = 6
_LINE_BYTES = 64
# A slab of the inputs, and two panels of its depth, fit in the second-level cache.
_SLAB_ROWS = 44 * TILE_ROWS
_SLAB_DEPTH = 768


@inline
def _tile(
    inputs: Pointer,
    input_stride: int,
    rows: int,
    panel: Pointer,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    upcoming: Pointer,
    shares: int,
) -> None:
    """Multiply up to six rows by a panel. Each output is summed in order of depth, whatever the other rows are.

    Meanwhile it fetches a panel's worth of memory, divided by `shares`, from `upcoming`.
    """
    # Missing rows repeat the last one, which costs nothing extra and writes the same values again.
    last = rows - 1
    r1, r2, r3, r4, r5 = min(1, last), min(2, last), min(3, last), min(4, last), min(5, last)
    t0 = t1 = t2 = t3 = t4 = t5 = splat(0.0)
    if accumulate:
        t0, t1, t2 = load(out, 0), load(out, r1 * out_stride), load(out, r2 * out_stride)
        t3, t4, t5 = load(out, r3 * out_stride), load(out, r4 * out_stride), load(out, r5 * out_stride)
    step = 4 // element_bytes(inputs)
    step_bytes = step * LANES * element_bytes(panel)
    lines = max(1, step_bytes // _LINE_BYTES)
    pace = (step_bytes // lines + shares - 1) // shares
    fetched = 0
    for at in range(0, depth, step):
        for _ in range(lines):
            prefetch(upcoming, fetched)
            fetched += pace
        t0 = multiply_add(t0, inputs, panel, at)
        t1 = multiply_add(t1, advance(inputs, r1 * input_stride), panel, at)
        t2 = multiply_add(t2, advance(inputs, r2 * input_stride), panel, at)
        t3 = multiply_add(t3, advance(inputs, r3 * input_stride), panel, at)
        t4 = multiply_add(t4, advance(inputs, r4 * input_stride), panel, at)
        t5 = multiply_add(t5, advance(inputs, r5 * input_stride), panel, at)
    store(out, 0, t0)
    store(out, r1 * out_stride, t1)
    store(out, r2 * out_stride, t2)
    store(out, r3 * out_stride, t3)
    store(out, r4 * out_stride, t4)
    store(out, r5 * out_stride, t5)


@helper
def multiply_panel(
    inputs: Pointer,
    input_stride: int,
    rows: int,
    panel: Pointer,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    upcoming: Pointer,
) -> None:
    """Multiply any number of rows by a panel, and meanwhile fetch the panel that comes next."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    share = depth * LANES // tiles
    for turn in range(tiles):
        row = turn * TILE_ROWS
        source, target = advance(inputs, row * input_stride), advance(out, row * out_stride)
        fetch = advance(upcoming, turn * share)
        _tile(source, input_stride, rows - row, panel, depth, target, out_stride, accumulate, fetch, tiles)


@helper
def _multiply_share(inputs: Array, panels: Array, out: Array, accumulate: bool, thread: int, threads: int) -> None:
    input_stride, out_stride, depth = inputs.shape[1], out.shape[1], panels.shape[1]
    for top in range(0, len(inputs), _SLAB_ROWS):
        height = min(_SLAB_ROWS, len(inputs) - top)
        tiles = (height + TILE_ROWS - 1) // TILE_ROWS
        # Threads split tiles, not panels, so that an odd number of panels keeps them equally busy.
        begin, end = len(panels) * tiles * thread // threads, len(panels) * tiles * (thread + 1) // threads
        for front in range(0, depth if begin < end else 0, _SLAB_DEPTH):
            for column in range(begin // tiles, (end + tiles - 1) // tiles):
                row = top + max(0, begin - column * tiles) * TILE_ROWS
                bottom = top + min(height, (end - column * tiles) * TILE_ROWS)
                panel = advance(start_of(panels), (column * depth + front) * LANES)
                multiply_panel(
                    advance(start_of(inputs), row * input_stride + front),
                    input_stride,
                    bottom - row,
                    panel,
                    min(_SLAB_DEPTH, depth - front),
                    advance(start_of(out), row * out_stride + column * LANES),
                    out_stride,
                    accumulate or front > 0,
                    advance(panel, depth * LANES),
                )


@kernel
def multiply(inputs: Array, panels: Array, out: Array, accumulate: bool, threads: int) -> None:
    """`out = inputs @ panels`, or `out +=`."""
    for thread in prange(threads):
        _multiply_share(inputs, panels, out, accumulate, thread, threads)
