"""Linear layers in 8-bit integers, with a scale for each token and each output. Their sums are exact.

A few inputs of a language model are hundreds of times larger than the rest, which one scale would round to zero. So
inputs and weights are first rotated, 64 at a time, by a Hadamard matrix. That spreads a large value over its block and
leaves the product as it was (Ashkboos et al., QuaRot, 2024).
"""

from numba import int64, prange

from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import (
    Array,
    multiply_panel,
    panels_in,
    share_of,
    slab_rows,
    tiles_in,
)
from warmbatch_worker.engines.planned.cpu.kernels.simd import (
    HADAMARD_SIZE,
    LANES,
    Pointer,
    advance,
    depth_bytes,
    fma,
    hadamard,
    integer_difference,
    load,
    max_of,
    maximum,
    splat,
    start_of,
    store,
    store_integers,
    sum_of,
    where_less,
)

_LEVELS = 127.5  # The largest value gets this, as in compressed-tensors.
_SMALLEST_SCALE = 1e-20  # A row that has only zeros gets this one.
_SLAB_WORDS = 384  # So much of a panel stays near the core while all the rows pass it.


@kernel
def round_rows(values: Array, rotated: int, zero: int, scratch: Array, out: Array, scales: Array) -> None:
    """Write each row as integers from `zero - 128` to `zero + 127`, and its scale. A NaN shows in the scale.

    The first `rotated` values are rotated. `scratch` has a row for each thread.
    """
    width = values.shape[1]
    for unsigned in prange(len(scratch)):
        thread = int64(unsigned)
        own = advance(start_of(scratch), thread * width)
        for row in range(len(values) * thread // len(scratch), len(values) * (thread + 1) // len(scratch)):
            source, target = advance(start_of(values), row * width), advance(start_of(out), row * width)
            scales[row] = _round_row(source, width, rotated, zero, own, target)


@helper
def _round_row(source: Pointer, width: int, rotated: int, zero: int, scratch: Pointer, target: Pointer) -> float:
    for at in range(0, width, LANES):
        store(scratch, at, load(source, at))
    for at in range(0, rotated, HADAMARD_SIZE):
        hadamard(scratch, at)
    largest = not_finite = splat(0.0)
    for at in range(0, width, LANES):
        value = load(scratch, at)
        largest = maximum(largest, maximum(value, 0.0 - value))
        not_finite = fma(value, 0.0, not_finite)
    scale = maximum(splat(max_of(largest)) / _LEVELS, _SMALLEST_SCALE)
    for at in range(0, width, LANES):
        level = load(scratch, at) / scale
        store_integers(target, at, where_less(level, 127.0, level, 127.0), zero)
    return float(max_of(scale) + sum_of(not_finite))


@kernel
def multiply_int8(
    words: Array,
    scales: Array,
    panels: Array,
    columns: Array,
    sums: Array,
    out: Array,
    accumulate: bool,
    cache_bytes: int,
) -> None:
    """Compute `out = inputs @ panels`, or with `accumulate` add the product to `out`.

    `words` has the rounded inputs, several to an int32. For each output, `columns` has its scale, and the bits of the
    sum that inputs of 0 give. `sums` is working memory, `[threads, rows, LANES]`.
    """
    for thread in prange(len(sums)):
        _multiply_share(words, scales, panels, columns, sums, out, accumulate, cache_bytes, int64(thread))


@helper
def _multiply_share(
    words: Array,
    scales: Array,
    panels: Array,
    columns: Array,
    sums: Array,
    out: Array,
    accumulate: bool,
    cache_bytes: int,
    thread: int,
) -> None:
    depth, width = words.shape[1], out.shape[1]
    word_bytes = depth_bytes(start_of(words), start_of(panels))
    own = advance(start_of(sums), thread * sums.shape[1] * LANES)
    share = share_of(len(words), thread, len(sums))
    slab = slab_rows(4 * depth, cache_bytes)
    for top in range(share.first, share.last, slab):
        height = min(slab, share.last - top)
        for column in range(*panels_in(share, len(panels))):
            begin, end = tiles_in(share, column, len(panels), height)
            if begin == end:
                continue
            for front in range(0, depth, _SLAB_WORDS):
                inputs = advance(start_of(words), (top + begin) * depth + front)
                panel = advance(start_of(panels), (column * depth + front) * word_bytes)
                deep = min(_SLAB_WORDS, depth - front)
                upcoming = advance(panel, deep * word_bytes)
                multiply_panel(inputs, depth, end - begin, panel, deep, own, LANES, front > 0, upcoming, deep)
            weight_scales = load(start_of(columns), column * LANES)
            zero_sums = load(start_of(columns), width + column * LANES)
            for row in range(top + begin, top + end):
                exact = integer_difference(load(own, (row - top - begin) * LANES), zero_sums)
                product = exact * weight_scales * scales[row]
                place = row * width + column * LANES
                store(start_of(out), place, product + load(start_of(out), place) if accumulate else product)
