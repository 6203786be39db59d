"""The layout of the KV cache, and the kernel that writes it.

A block of keys is a matrix in panels, `[BLOCK_SIZE / LANES, size, LANES]`, and so is a block of values,
`[width / LANES, BLOCK_SIZE, LANES]`, where `width` is the head size padded to whole vectors.
"""

from numba import int64, prange

from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES, Pointer, advance, start_of, store
from warmbatch_worker.engines.planned.step import BLOCK_SIZE


@inline
def row_at(array: Array, first: int, second: int) -> Pointer:
    """Return a pointer to `array[first, second]`, in an array of three dimensions."""
    return advance(start_of(array), (first * array.shape[1] + second) * array.shape[2])


@inline
def _place(column: int, depth: int, depths: int, step: int) -> int:
    """Return the index of an element in a matrix of panels."""
    within = depth & (step - 1)
    return (column // LANES * depths + depth - within) * LANES + column % LANES * step + within


@kernel
def write_cache(qkv: Array, heads: int, slots: Array, copies: Array, keys: Array, values: Array, step: int) -> None:
    """Write each token's key and value to its slot, and then make the block copies.

    `keys` and `values` are `[blocks, kv_heads, elements]`, with `step` depths side by side.
    """
    kv_heads, size = keys.shape[1], keys.shape[2] // BLOCK_SIZE
    for unit in prange(kv_heads * len(slots)):
        head, token = divmod(int64(unit), len(slots))  # Numba's loop index is unsigned.
        block, offset = divmod(slots[token], BLOCK_SIZE)
        key = advance(start_of(qkv), token * qkv.shape[1] + (heads + head) * size)
        _write_slot(
            key,
            advance(key, kv_heads * size),
            row_at(keys, block, head),
            row_at(values, block, head),
            offset,
            size,
            step,
        )
    for copy in range(len(copies)):
        _copy_slots(keys, values, copies[copy, 0], copies[copy, 1], copies[copy, 2], step)


@helper
def _write_slot(
    key: Pointer, value: Pointer, keys: Pointer, values: Pointer, offset: int, size: int, step: int
) -> None:
    for at in range(size):
        store(keys, _place(offset, at, size, step), key[at])
        store(values, _place(at, offset, BLOCK_SIZE, step), value[at])


@helper
def _copy_slots(keys: Array, values: Array, source: int, target: int, length: int, step: int) -> None:
    size = keys.shape[2] // BLOCK_SIZE
    for head in range(keys.shape[1]):
        old, new = row_at(keys, source, head), row_at(keys, target, head)
        for column in range(0, length, LANES):
            for depth in range(0, size, step):
                _copy(old, new, _place(column, depth, size, step), min(LANES, length - column) * step)
        old, new = row_at(values, source, head), row_at(values, target, head)
        paired = length - length % step
        for column in range(0, size, LANES):
            _copy(old, new, column * BLOCK_SIZE, paired * LANES)
        if paired < length:  # Its partner is the new sequence's own token.
            for column in range(size):
                _copy(old, new, _place(column, paired, BLOCK_SIZE, step), 1)


@inline
def _copy(source: Pointer, target: Pointer, start: int, count: int) -> None:
    for at in range(start, start + count):
        target[at] = source[at]
