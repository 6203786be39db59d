"""Paged attention kernels.

A block of keys is a matrix in panels, `[BLOCK_SIZE / LANES, size, LANES]`, and so is a block of values,
`[width / LANES, BLOCK_SIZE, LANES]`, where `width` is the head size padded to whole vectors. Neighbouring queries that
see the same block go through it in the same tiles, which batches a shared prefix at any depth of the prefix tree.
Every sum runs by absolute position, so sharing changes no bit.
"""

from typing import NamedTuple

import numpy as np
from numba import int64, prange

from warmbatch_worker.engines.planned.cpu.kernels.elementwise import exp, rough_exp, sigmoid
from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array, multiply_panel
from warmbatch_worker.engines.planned.cpu.kernels.simd import (
    LANES,
    Pointer,
    advance,
    element_bytes,
    fma,
    lane_numbers,
    load,
    max_of,
    maximum,
    splat,
    start_of,
    store,
    sum_of,
    take_ticket,
    where_less,
)
from warmbatch_worker.engines.planned.step import BLOCK_SIZE


class TokenArrays(NamedTuple):
    """The arrays of a `Layout` that attention reads."""

    positions: Array
    horizons: Array
    spans: Array
    tables: Array


class Scoring(NamedTuple):
    """The numbers of a layer's `AttentionParams` and `Window`."""

    scale: float
    softcap: float
    window: int
    is_chunked: bool


class Scratch(NamedTuple):
    """Working memory, `[threads, queries, ...]`. Queries and weights have the type of the matrix products' inputs."""

    queries: Array  # [..., size]
    scores: Array  # [..., positions]
    weights: Array  # [..., positions]
    totals: Array
    mixed: Array  # [..., width]
    work_items: Array  # [threads, items, 5]


@inline
def _cell(array: Array, first: int, second: int) -> Pointer:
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
            key, advance(key, kv_heads * size), _cell(keys, block, head), _cell(values, block, head), offset, size, step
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
        old, new = _cell(keys, source, head), _cell(keys, target, head)
        for column in range(0, length, LANES):
            for depth in range(0, size, step):
                _copy(old, new, _place(column, depth, size, step), min(LANES, length - column) * step)
        old, new = _cell(values, source, head), _cell(values, target, head)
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


@kernel
def attend(
    qkv: Array,
    keys: Array,
    values: Array,
    positions: Array,
    horizons: Array,
    spans: Array,
    tables: Array,
    scoring: Scoring,
    sinks: Array,
    group: int,
    queries: Array,
    scores: Array,
    weights: Array,
    totals: Array,
    mixed: Array,
    work_items: Array,
    out: Array,
) -> None:
    """Write each token's attention output to `out`.

    `group` query heads share a KV head. Threads take the next few tokens of one KV head until none are left.
    `sinks` has a score for each query head, or is empty.
    """
    tickets = np.zeros(1, np.int64)
    scale, softcap, window, is_chunked = scoring
    for thread in prange(len(queries)):
        tokens, scratch = (
            TokenArrays(positions, horizons, spans, tables),
            Scratch(queries, scores, weights, totals, mixed, work_items),
        )
        own_scoring = Scoring(scale, softcap, window, is_chunked)
        _attend_share(int64(thread), tickets, qkv, keys, values, tokens, own_scoring, sinks, group, scratch, out)


@helper
def _attend_share(
    thread: int,
    tickets: Array,
    qkv: Array,
    keys: Array,
    values: Array,
    tokens: TokenArrays,
    scoring: Scoring,
    sinks: Array,
    group: int,
    scratch: Scratch,
    out: Array,
) -> None:
    stride = scratch.queries.shape[1] // group
    parts = (len(qkv) + stride - 1) // stride
    while True:
        head, part = divmod(take_ticket(start_of(tickets)), parts)
        if head >= keys.shape[1]:
            return
        end = min(len(qkv), (part + 1) * stride)
        work = _Work(thread, head, group, part * stride, end, scoring.window, scoring.is_chunked)
        _gather_queries(work, qkv, scratch)
        work_items = _list_work_items(work, tokens, scratch.work_items)
        _score(work, work_items, keys, scratch)
        _softmax(work, tokens, scoring.scale, scoring.softcap, sinks, scratch)
        _mix(work, work_items, values, scratch)
        _scatter_results(work, scratch, out)


class _Work(NamedTuple):
    """What a thread takes at once: some neighbouring tokens of one KV head."""

    thread: int
    kv_head: int
    group: int
    begin: int  # Tokens.
    end: int
    window: int
    is_chunked: bool


@inline
def _oldest_seen(position: int, work: _Work) -> int:
    if work.is_chunked:
        return position - position % work.window
    return max(0, position - work.window + 1) if work.window else 0


@inline
def _block_seen(work: _Work, tokens: TokenArrays, token: int, column: int) -> int:
    """Return the block that a token sees at that place in its table, or -1."""
    position = tokens.positions[token]
    seen = _oldest_seen(position, work) // BLOCK_SIZE <= column <= tokens.horizons[token] // BLOCK_SIZE
    return int(tokens.tables[tokens.spans[token], column]) if seen else -1


@helper
def _list_work_items(work: _Work, tokens: TokenArrays, work_items: Array) -> int:
    """List each block with the neighbouring queries that see it, in order of position. Return how many there are."""
    count = 0
    for column in range(tokens.tables.shape[1]):
        end = work.begin
        while end < work.end:
            first, block, newest = end, _block_seen(work, tokens, end, column), 0
            while end < work.end and _block_seen(work, tokens, end, column) == block:
                newest = max(newest, tokens.horizons[end])
                end += 1
            if block >= 0:
                work_item = _cell(work_items, work.thread, count)
                work_item[0], work_item[1], work_item[2] = (
                    block,
                    (first - work.begin) * work.group,
                    (end - first) * work.group,
                )
                work_item[3], work_item[4] = column * BLOCK_SIZE, min(BLOCK_SIZE, newest + 1 - column * BLOCK_SIZE)
                count += 1
    return count


@inline
def _work_item(work: _Work, scratch: Scratch, number: int) -> tuple[int, int, int, int, int]:
    """Return a work item's block, first row, number of rows, first position, and number of slots."""
    work_item = _cell(scratch.work_items, work.thread, number)
    return work_item[0], work_item[1], work_item[2], work_item[3], work_item[4]


@helper
def _gather_queries(work: _Work, qkv: Array, scratch: Scratch) -> None:
    width = work.group * scratch.queries.shape[2]
    for token in range(work.begin, work.end):
        source = advance(start_of(qkv), token * qkv.shape[1] + work.kv_head * width)
        target = _cell(scratch.queries, work.thread, (token - work.begin) * work.group)
        for at in range(width):
            store(target, at, source[at])


@helper
def _score(work: _Work, work_items: int, keys: Array, scratch: Scratch) -> None:
    size, stride = scratch.queries.shape[2], scratch.scores.shape[2]
    for number in range(work_items):
        block, row, rows, start, slots = _work_item(work, scratch, number)
        following, _, _, _, following_slots = _work_item(work, scratch, min(number + 1, work_items - 1))
        queries = _cell(scratch.queries, work.thread, row)
        for slot in range(0, slots, LANES):
            panel = advance(_cell(keys, block, work.kv_head), slot * size)
            upcoming = advance(_cell(keys, following, work.kv_head), slot * size)
            scores = advance(_cell(scratch.scores, work.thread, row), start + slot)
            wanted = size if slot < following_slots else 0
            multiply_panel(queries, size, rows, panel, size, scores, stride, False, upcoming, wanted)


@helper
def _softmax(work: _Work, tokens: TokenArrays, scale: float, softcap: float, sinks: Array, scratch: Scratch) -> None:
    """Turn scores into unnormalized weights, which are zero for what a query does not see in its blocks."""
    for row in range((work.end - work.begin) * work.group):
        token = work.begin + row // work.group
        newest = tokens.horizons[token]
        oldest = _oldest_seen(tokens.positions[token], work)
        start, stop = oldest - oldest % BLOCK_SIZE, newest - newest % BLOCK_SIZE + BLOCK_SIZE
        scores, weights = _cell(scratch.scores, work.thread, row), _cell(scratch.weights, work.thread, row)
        if softcap:
            for at in range(start, stop, LANES):
                tanh = sigmoid(load(scores, at) * (2 * scale / softcap)) * 2.0 - 1.0
                store(scores, at, tanh * (softcap / scale))
        for at in range(start, oldest, LANES):
            store(scores, at, where_less(lane_numbers(at - oldest), 0.0, -np.inf, load(scores, at)))
        for at in range(newest - newest % LANES, stop, LANES):
            store(scores, at, where_less(0.0, lane_numbers(at - newest), -np.inf, load(scores, at)))
        largest, total = splat(-np.inf), splat(0.0)
        for at in range(start, stop, LANES):
            largest = maximum(largest, load(scores, at))
        shift = -max_of(largest) * scale
        for at in range(start, stop, LANES):
            exponent = fma(load(scores, at), scale, shift)
            weight = rough_exp(exponent) if element_bytes(weights) == 2 else exp(exponent)
            store(weights, at, weight)
            total = total + weight
        scratch.totals[work.thread, row] = sum_of(total)
        if len(sinks):
            scratch.totals[work.thread, row] += np.exp(sinks[work.kv_head * work.group + row % work.group] + shift)


@helper
def _mix(work: _Work, work_items: int, values: Array, scratch: Scratch) -> None:
    width, stride = scratch.mixed.shape[2], scratch.weights.shape[2]
    for at in range(0, (work.end - work.begin) * work.group * width, LANES):
        store(_cell(scratch.mixed, work.thread, 0), at, splat(0.0))
    for number in range(work_items):
        block, row, rows, start, slots = _work_item(work, scratch, number)
        following, _, _, _, following_slots = _work_item(work, scratch, min(number + 1, work_items - 1))
        weights = advance(_cell(scratch.weights, work.thread, row), start)
        for lane in range(0, width, LANES):
            panel = advance(_cell(values, block, work.kv_head), lane * BLOCK_SIZE)
            upcoming = advance(_cell(values, following, work.kv_head), lane * BLOCK_SIZE)
            mixed = advance(_cell(scratch.mixed, work.thread, row), lane)
            multiply_panel(weights, stride, rows, panel, slots, mixed, width, True, upcoming, following_slots)


@helper
def _scatter_results(work: _Work, scratch: Scratch, out: Array) -> None:
    size = scratch.queries.shape[2]
    for row in range((work.end - work.begin) * work.group):
        token, member = divmod(row, work.group)
        target = advance(
            start_of(out), (work.begin + token) * out.shape[1] + (work.kv_head * work.group + member) * size
        )
        mixed, scale = _cell(scratch.mixed, work.thread, row), np.float32(1) / scratch.totals[work.thread, row]
        for at in range(size):
            store(target, at, mixed[at] * scale)
