"""Matrix products. Linear layers and both halves of attention are made of the one tile here.

The right-hand matrix is stored in panels of `LANES` columns, `[panel, depth, lane]`, which a tile reads front to back.
For bfloat16 inputs two neighbouring depths sit side by side: `[panel, depth / 2, lane, 2]`. So do as many integers
as the processor multiplies at once.
"""

from typing import Any, NamedTuple

from numba import int64, prange
from numpy.typing import NDArray

from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.kernels.simd import (
    LANES,
    Pointer,
    advance,
    depth_bytes,
    element_bytes,
    keep_rolled,
    load,
    multiply_add,
    prefetch,
    splat,
    start_of,
    store,
)

Array = NDArray[Any]

TILE_ROWS = 6
_UNROLLED = 64 // LANES  # Steps to a pass. With narrow vectors, a step is too short to hide the loop's own work.
# One request for every second cache line was enough where the AVX-512 tile was tuned. Zen 3 needs one for each.
_LINE_BYTES = 128 if LANES == 64 else 64
_SLAB_DEPTH = 768
_LEAST_SLAB_TILES = 16  # With fewer, each slab's pass over the weights would wait for memory.
_OWN_ROWS = 8 * TILE_ROWS  # With so many, a thread multiplies for longer than it takes to fetch all the weights.


@inline
def _tile(
    rows: int,
    inputs: Pointer,
    input_stride: int,
    panel: Pointer,
    depth: int,
    out: Pointer,
    out_stride: int,
    accumulate: bool,
    upcoming: Pointer,
    pace: int,
) -> None:
    """Multiply up to six rows by a panel. Each output is summed in order of depth, whatever the other rows are.

    For each cache line of the panel, it fetches `pace` bytes from `upcoming`.
    """
    # Missing rows repeat the last one. `rows` is a constant, so the compiler drops the repeats.
    last = rows - 1
    r1, r2, r3, r4, r5 = min(1, last), min(2, last), min(3, last), min(4, last), min(5, last)
    t0 = t1 = t2 = t3 = t4 = t5 = splat(0.0)
    if accumulate:
        t0, t1, t2 = load(out, 0), load(out, r1 * out_stride), load(out, r2 * out_stride)
        t3, t4, t5 = load(out, r3 * out_stride), load(out, r4 * out_stride), load(out, r5 * out_stride)
    step, fetched = 4 // element_bytes(inputs), 0
    for front in range(0, depth, step * _UNROLLED):
        for _ in range(_lines_per_pass(inputs, panel)):
            prefetch(upcoming, fetched)
            fetched += pace
        for number in range(_UNROLLED):
            at = front + number * step
            keep_rolled(at)
            if at >= depth:
                break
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


@inline
def _lines_per_pass(inputs: Pointer, panel: Pointer) -> int:
    step_bytes = 4 // element_bytes(inputs) * depth_bytes(inputs, panel)
    return int(max(1, _UNROLLED * step_bytes // _LINE_BYTES))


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
    upcoming_depth: int,
) -> None:
    """Multiply any number of rows by a panel, and meanwhile fetch the panel that comes next."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    lines = max(1, depth * element_bytes(inputs) // 4 // _UNROLLED) * _lines_per_pass(inputs, panel)
    wanted = upcoming_depth * depth_bytes(inputs, panel)
    pace = min(_LINE_BYTES, (wanted + tiles * lines - 1) // (tiles * lines))
    for at in range(tiles * lines * pace, wanted, _LINE_BYTES):  # After a short panel, the rest of a long one.
        prefetch(upcoming, at)
    for tile in range(tiles):
        row = tile * TILE_ROWS
        source, target = advance(inputs, row * input_stride), advance(out, row * out_stride)
        fetch = advance(upcoming, tile * lines * pace // element_bytes(panel))
        if rows - row > 5:
            _tile(int64(6), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)
        elif rows - row == 5:
            _tile(int64(5), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)
        elif rows - row == 4:
            _tile(int64(4), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)
        elif rows - row == 3:
            _tile(int64(3), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)
        elif rows - row == 2:
            _tile(int64(2), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)
        else:
            _tile(int64(1), source, input_stride, panel, depth, target, out_stride, accumulate, fetch, pace)


class Share(NamedTuple):
    """A thread's part of a product: of the rows from `first` up to `last`, one of `parts` ranges of columns."""

    first: int
    last: int
    part: int
    parts: int


@inline
def share_of(rows: int, thread: int, threads: int) -> Share:
    if rows >= threads * _OWN_ROWS:  # Then a row stays with one core from kernel to kernel.
        return Share(rows * thread // threads, rows * (thread + 1) // threads, int64(0), int64(1))
    return Share(int64(0), rows, thread, threads)


@inline
def slab_rows(row_bytes: int, cache_bytes: int) -> int:
    """Return how many rows of inputs fit in the second-level cache, and leave room for two panels."""
    return TILE_ROWS * max(_LEAST_SLAB_TILES, cache_bytes * 4 // 5 // row_bytes // TILE_ROWS)


@inline
def panels_in(share: Share, columns: int) -> tuple[int, int]:
    """Return the range of the panels in which a thread may have tiles."""
    return columns * share.part // share.parts, (columns * (share.part + 1) + share.parts - 1) // share.parts


@inline
def tiles_in(share: Share, column: int, columns: int, height: int) -> tuple[int, int]:
    """Return the range of a slab's rows for which a thread computes that panel. It may be empty.

    Threads split tiles, not panels, so that an odd number of panels keeps them equally busy.
    """
    tiles = (height + TILE_ROWS - 1) // TILE_ROWS
    begin = columns * tiles * share.part // share.parts - column * tiles
    end = columns * tiles * (share.part + 1) // share.parts - column * tiles
    return min(height, max(0, begin) * TILE_ROWS), min(height, max(0, end) * TILE_ROWS)


@kernel
def multiply(inputs: Array, panels: Array, out: Array, accumulate: bool, cache_bytes: int, threads: int) -> None:
    """Compute `out = inputs @ panels`, or with `accumulate` add the product to `out`."""
    for thread in prange(threads):
        _multiply_share(inputs, panels, out, accumulate, cache_bytes, share_of(len(inputs), int64(thread), threads))


@helper
def _multiply_share(inputs: Array, panels: Array, out: Array, accumulate: bool, cache_bytes: int, share: Share) -> None:
    input_stride, out_stride, depth, lanes = inputs.shape[1], out.shape[1], panels.shape[1], panels.shape[2]
    slab = slab_rows(min(depth, _SLAB_DEPTH) * element_bytes(start_of(inputs)), cache_bytes)
    for top in range(share.first, share.last, slab):
        height = min(slab, share.last - top)
        for front in range(0, depth, _SLAB_DEPTH):
            for column in range(*panels_in(share, len(panels))):
                begin, end = tiles_in(share, column, len(panels), height)
                if begin == end:
                    continue
                panel = advance(start_of(panels), (column * depth + front) * lanes)
                deep = min(_SLAB_DEPTH, depth - front)
                multiply_panel(
                    advance(start_of(inputs), (top + begin) * input_stride + front),
                    input_stride,
                    end - begin,
                    panel,
                    deep,
                    advance(start_of(out), (top + begin) * out_stride + column * LANES),
                    out_stride,
                    accumulate or front > 0,
                    advance(panel, depth * lanes),
                    deep,
                )
