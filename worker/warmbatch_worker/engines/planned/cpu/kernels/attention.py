"""The paged attention kernel.

Neighbouring queries that see the same block go through it in the same tiles, which batches a shared prefix at any depth
of the prefix tree. They take their context a segment at a time, with a running softmax, so their scores stay in the
processor's cache. Segments and sums go by absolute position, so sharing changes no bit.
"""

from typing import NamedTuple

import numpy as np
from numba import boolean, int64, prange

from warmbatch_worker.engines.planned.cpu.kernels.elementwise import exp, rough_exp, sigmoid
from warmbatch_worker.engines.planned.cpu.kernels.jit import helper, inline, kernel
from warmbatch_worker.engines.planned.cpu.kernels.kv_cache import row_at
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

SEGMENT_BLOCKS = 8
SEGMENT_SIZE = SEGMENT_BLOCKS * BLOCK_SIZE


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
    scores: Array  # [..., a segment's positions]
    weights: Array  # [..., a segment's positions]
    totals: Array  # [..., 2]: the sum of the weights so far, and the shift in their exponents.
    mixed: Array  # [..., width]
    work_items: Array  # [threads, items, 5]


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
        for segment in range(*_segments_seen(work, tokens)):
            work_items = _list_work_items(work, segment, tokens, scratch.work_items)
            _score(work, work_items, keys, scratch)
            _softmax(work, segment, tokens, scoring.scale, scoring.softcap, scratch)
            _mix(work, work_items, values, scratch)
        _scatter_results(work, sinks, scratch, out)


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
def _segments_seen(work: _Work, tokens: TokenArrays) -> tuple[int, int]:
    oldest = newest = tokens.positions[work.begin]
    for token in range(work.begin, work.end):
        oldest = min(oldest, _oldest_seen(tokens.positions[token], work))
        newest = max(newest, tokens.horizons[token])
    return oldest // SEGMENT_SIZE, newest // SEGMENT_SIZE + 1


@inline
def _block_seen(work: _Work, tokens: TokenArrays, token: int, column: int) -> int:
    """Return the block that a token sees at that place in its table, or -1."""
    position = tokens.positions[token]
    seen = _oldest_seen(position, work) // BLOCK_SIZE <= column <= tokens.horizons[token] // BLOCK_SIZE
    return int(tokens.tables[tokens.spans[token], column]) if seen else -1


@helper
def _list_work_items(work: _Work, segment: int, tokens: TokenArrays, work_items: Array) -> int:
    """List a segment's blocks in order, each with the neighbouring queries that see it. Return how many there are."""
    count = 0
    for column in range(segment * SEGMENT_BLOCKS, min((segment + 1) * SEGMENT_BLOCKS, tokens.tables.shape[1])):
        end = work.begin
        while end < work.end:
            first, block, newest = end, _block_seen(work, tokens, end, column), 0
            while end < work.end and _block_seen(work, tokens, end, column) == block:
                newest = max(newest, tokens.horizons[end])
                end += 1
            if block >= 0:
                work_item = row_at(work_items, work.thread, count)
                work_item[0] = block
                work_item[1] = (first - work.begin) * work.group
                work_item[2] = (end - first) * work.group
                work_item[3] = column % SEGMENT_BLOCKS * BLOCK_SIZE
                work_item[4] = min(BLOCK_SIZE, newest + 1 - column * BLOCK_SIZE)
                count += 1
    return count


@inline
def _work_item(work: _Work, scratch: Scratch, number: int) -> tuple[int, int, int, int, int]:
    """Return a work item's block, first row, number of rows, offset in the segment, and number of slots."""
    work_item = row_at(scratch.work_items, work.thread, number)
    return work_item[0], work_item[1], work_item[2], work_item[3], work_item[4]


@helper
def _gather_queries(work: _Work, qkv: Array, scratch: Scratch) -> None:
    """Copy the queries side by side, and start their sums."""
    width = work.group * scratch.queries.shape[2]
    for token in range(work.begin, work.end):
        source = advance(start_of(qkv), token * qkv.shape[1] + work.kv_head * width)
        target = row_at(scratch.queries, work.thread, (token - work.begin) * work.group)
        for at in range(width):
            store(target, at, source[at])
    for row in range((work.end - work.begin) * work.group):
        totals = row_at(scratch.totals, work.thread, row)
        totals[0], totals[1] = 0.0, np.inf
        for at in range(0, scratch.mixed.shape[2], LANES):
            store(row_at(scratch.mixed, work.thread, row), at, splat(0.0))


@helper
def _score(work: _Work, work_items: int, keys: Array, scratch: Scratch) -> None:
    size, stride = scratch.queries.shape[2], scratch.scores.shape[2]
    for number in range(work_items):
        block, row, rows, start, slots = _work_item(work, scratch, number)
        following, _, _, _, following_slots = _work_item(work, scratch, min(number + 1, work_items - 1))
        queries = row_at(scratch.queries, work.thread, row)
        for slot in range(0, slots, LANES):
            panel = advance(row_at(keys, block, work.kv_head), slot * size)
            upcoming = advance(row_at(keys, following, work.kv_head), slot * size)
            scores = advance(row_at(scratch.scores, work.thread, row), start + slot)
            wanted = size if slot < following_slots else 0
            multiply_panel(queries, size, rows, panel, size, scores, stride, boolean(False), upcoming, wanted)


@helper
def _softmax(work: _Work, segment: int, tokens: TokenArrays, scale: float, softcap: float, scratch: Scratch) -> None:
    """Turn a segment's scores into unnormalized weights, which are zero for what a query does not see in its blocks."""
    for row in range((work.end - work.begin) * work.group):
        token = work.begin + row // work.group
        newest = min(SEGMENT_SIZE - 1, tokens.horizons[token] - segment * SEGMENT_SIZE)
        oldest = max(0, _oldest_seen(tokens.positions[token], work) - segment * SEGMENT_SIZE)
        if newest < oldest:
            continue
        start, stop = oldest - oldest % BLOCK_SIZE, newest - newest % BLOCK_SIZE + BLOCK_SIZE
        scores, weights = row_at(scratch.scores, work.thread, row), row_at(scratch.weights, work.thread, row)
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
        totals, mixed = row_at(scratch.totals, work.thread, row), row_at(scratch.mixed, work.thread, row)
        _lower_shift(np.float32(-max_of(largest) * scale), totals, mixed, scratch.mixed.shape[2])
        shift = totals[1]
        for at in range(start, stop, LANES):
            exponent = fma(load(scores, at), scale, shift)
            weight = rough_exp(exponent) if element_bytes(weights) == 2 else exp(exponent)
            store(weights, at, weight)
            total = total + weight
        totals[0] += sum_of(total)


@inline
def _lower_shift(shift: np.float32, totals: Pointer, mixed: Pointer, width: int) -> None:
    """If a segment has a query's highest score so far, scale down what the query has summed before."""
    if shift >= totals[1]:
        return
    if totals[0]:
        factor = exp(splat(shift - totals[1]))
        totals[0] *= max_of(factor)
        for at in range(0, width, LANES):
            store(mixed, at, load(mixed, at) * factor)
    totals[1] = shift


@helper
def _mix(work: _Work, work_items: int, values: Array, scratch: Scratch) -> None:
    width, stride = scratch.mixed.shape[2], scratch.weights.shape[2]
    for number in range(work_items):
        block, row, rows, start, slots = _work_item(work, scratch, number)
        following, _, _, _, following_slots = _work_item(work, scratch, min(number + 1, work_items - 1))
        weights = advance(row_at(scratch.weights, work.thread, row), start)
        for lane in range(0, width, LANES):
            panel = advance(row_at(values, block, work.kv_head), lane * BLOCK_SIZE)
            upcoming = advance(row_at(values, following, work.kv_head), lane * BLOCK_SIZE)
            mixed = advance(row_at(scratch.mixed, work.thread, row), lane)
            multiply_panel(weights, stride, rows, panel, slots, mixed, width, boolean(True), upcoming, following_slots)


@helper
def _scatter_results(work: _Work, sinks: Array, scratch: Scratch, out: Array) -> None:
    size = scratch.queries.shape[2]
    for row in range((work.end - work.begin) * work.group):
        token, member = divmod(row, work.group)
        target = advance(
            start_of(out), (work.begin + token) * out.shape[1] + (work.kv_head * work.group + member) * size
        )
        totals = row_at(scratch.totals, work.thread, row)
        if len(sinks):
            totals[0] += np.exp(sinks[work.kv_head * work.group + member] + totals[1])
        mixed, scale = row_at(scratch.mixed, work.thread, row), np.float32(1) / totals[0]
        for at in range(size):
            store(target, at, mixed[at] * scale)
