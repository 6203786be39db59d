"""Paged attention over the tiles of a step.

A line folds its keys into a running softmax, a fixed number at a time and in the order of their positions. Keys that it
does not see change no bit of that state, and a narrow tile takes the state over unrounded. So a line's result does not
depend on its tile, nor on where it is handed over.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmbatch_worker.engines.planned.backend import AttentionParams
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.triton_backend.card import Card, TileSizes
from warmbatch_worker.engines.planned.triton_backend.inputs import StepParts
from warmbatch_worker.engines.planned.triton_backend.kernels import fp8
from warmbatch_worker.engines.planned.triton_backend.tiles import Run, Tile
from warmbatch_worker.engines.planned.windows import Window

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
_RUN_FIELDS = tl.constexpr(len(Run._fields))
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_PEAK = tl.constexpr(-1e30)  # Finite, so that a line that has seen nothing yet gives no NaN.
# A launch cannot know how many tiles a replay will have. So it has this many programs for each processor at most,
# which take the tiles in turn. A program without a tile still costs a little.
_WIDE_PROGRAMS = 2
_NARROW_PROGRAMS = 16


def attend(
    query: Tensor, cache: Tensor, step: StepParts, params: AttentionParams, window: Window, sizes: TileSizes, card: Card
) -> Tensor:
    """Return attention's output, `[tokens, heads, size]`. That of a padding token is undefined.

    `cache` is one layer's, `[slots, 2, kv_heads, size]`, and has the step's own keys and values already.
    """
    tokens, heads, head_size = query.shape
    kv_heads = cache.shape[2]
    out = query.new_empty(tokens, heads, head_size)
    sums = query.new_empty(tokens, heads, head_size, dtype=torch.float32)
    softmax = query.new_empty(tokens, heads, 2, dtype=torch.float32)
    if cache.dtype == torch.uint8 and card.has_fp8:
        cache = cache.view(torch.float8_e4m3fn)
    for tiles, lines, programs, is_narrow in (
        (step.wide_tiles, sizes.wide_lines, _WIDE_PROGRAMS, False),
        (step.narrow_tiles, sizes.narrow_lines, _NARROW_PROGRAMS, True),
    ):
        _attend[(min(tokens * kv_heads, programs * card.processors),)](
            query,
            query.stride(0),
            query.stride(1),
            cache,
            out,
            sums,
            softmax,
            tiles,
            step.runs,
            step.members,
            step.positions,
            step.is_handed_over,
            step.tables,
            params.sinks,
            params.scale,
            WINDOW=window.size,
            IS_CHUNKED=window.is_chunked,
            SOFTCAP=params.softcap,
            KV_HEADS=kv_heads,
            GROUP=sizes.group,
            HEAD_SIZE=head_size,
            WIDTH=sizes.width,
            LINES=lines,
            KEYS=sizes.keys,
            IS_NARROW=is_narrow,
            num_warps=sizes.warps(lines),
            num_stages=2 * sizes.stages - 1,  # Triton gives the load of a block's number as many as that of its keys.
            enable_fp_fusion=False,  # The compiler might fuse other operations in the two kinds of tile.
        )
    return out


@triton.jit
def _attend(
    query: tl.tensor,
    token_stride: int,
    head_stride: int,
    cache: tl.tensor,
    out: tl.tensor,
    saved_sums: tl.tensor,
    saved_softmax: tl.tensor,
    tiles: tl.tensor,
    runs: tl.tensor,
    members: tl.tensor,
    positions: tl.tensor,
    handed_over: tl.tensor,
    tables: tl.tensor,
    sinks: tl.tensor | None,
    scale: float,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    IS_NARROW: tl.constexpr,
) -> None:
    member = tl.arange(0, LINES) // GROUP
    columns = tl.arange(0, WIDTH)[None, :]
    in_head = columns < HEAD_SIZE
    for item in range(tl.program_id(0), tl.load(tiles) * KV_HEADS, tl.num_programs(0)):
        first_member, end_member, first_run, end_run = _read_tile(tiles + 1, item // KV_HEADS)
        kv_head = item % KV_HEADS
        is_real = first_member + member < end_member
        token = tl.load(members + first_member + member, is_real, other=0)
        position = tl.load(positions + token)
        is_handed_over = is_real & (tl.load(handed_over + token) != 0)
        head = kv_head * GROUP + tl.arange(0, LINES) % GROUP
        line = token * KV_HEADS * GROUP + head
        cells = line[:, None] * HEAD_SIZE + columns
        query_cells = (token * token_stride + head * head_stride)[:, None] + columns
        queries = tl.load(query + query_cells, is_real[:, None] & in_head, other=0.0)

        # The running softmax: the highest score, the sum of the weights, and that of the weighted values.
        if IS_NARROW:
            peak = tl.load(saved_softmax + 2 * line, is_handed_over, other=_NO_PEAK)
            total = tl.load(saved_softmax + 2 * line + 1, is_handed_over, other=0.0)
            sums = tl.load(saved_sums + cells, is_handed_over[:, None] & in_head, other=0.0)
        else:
            peak = tl.full([LINES], _NO_PEAK, tl.float32)
            total = tl.zeros([LINES], tl.float32)
            sums = tl.zeros([LINES, WIDTH], tl.float32)

        for number in range(first_run, end_run):
            table, start, stop, first_reader, end_reader, earliest = _read_run(runs, number)
            newest = tl.where((member >= first_reader) & (member < end_reader), position, -1)[:, None]
            if IS_CHUNKED:
                start = tl.maximum(start, earliest // WINDOW * WINDOW // KEYS * KEYS)
            elif WINDOW:
                start = tl.maximum(start, tl.maximum(earliest - WINDOW + 1, 0) // KEYS * KEYS)
            for first in range(start, stop, KEYS):
                offsets = tl.arange(0, KEYS)
                column = first // _BLOCK_SIZE
                slot = (tl.load(tables + table + column).to(tl.int64) - column) * _BLOCK_SIZE + first
                keys = cache + (slot * 2 * KV_HEADS + kv_head) * HEAD_SIZE
                keys += offsets[:, None] * (2 * KV_HEADS * HEAD_SIZE) + columns
                is_cached = (first + offsets < stop)[:, None] & in_head
                scores = tl.dot(queries, tl.trans(_cached(keys, is_cached, queries.dtype)), input_precision="ieee")
                if SOFTCAP > 0:
                    scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)  # A tanh.
                else:
                    scores *= scale * _LOG2_E
                age = newest - (first + offsets)[None, :]
                is_seen = age >= 0
                if IS_CHUNKED:
                    is_seen &= age <= newest % WINDOW
                elif WINDOW:
                    is_seen &= age < WINDOW
                scores = tl.where(is_seen, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
                shrink = tl.exp2(peak - new_peak)
                peak = new_peak
                total = total * shrink + _exact_sums(weights)
                values = _cached(keys + KV_HEADS * HEAD_SIZE, is_cached, queries.dtype)
                sums = tl.dot(weights.to(queries.dtype), values, sums * shrink[:, None], input_precision="ieee")

        is_done = is_real
        if not IS_NARROW:
            tl.store(saved_softmax + 2 * line, peak, is_handed_over)
            tl.store(saved_softmax + 2 * line + 1, total, is_handed_over)
            tl.store(saved_sums + cells, sums, is_handed_over[:, None] & in_head)
            is_done &= ~is_handed_over
        if sinks is not None:
            sink = tl.load(sinks + head).to(tl.float32) * _LOG2_E
            total += tl.exp2(tl.where(is_done, sink - peak, 0.0))
        result = sums / tl.where(is_done, total, 1.0)[:, None]
        tl.store(out + cells, result.to(queries.dtype), is_done[:, None] & in_head)


@triton.jit
def _read_tile(tiles: tl.tensor, number: int) -> tl.tensor:
    """Return the fields of a `Tile`."""
    at = tiles + number * _TILE_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _read_run(runs: tl.tensor, number: int) -> tl.tensor:
    """Return the fields of a `Run`."""
    at = runs + number * _RUN_FIELDS
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4), tl.load(at + 5)


@triton.jit
def _exact_sums(weights: tl.tensor) -> tl.tensor:
    """Add up each line as integers, because the order of a sum depends on how the compiler lays out a tile.

    A weight is at most 1, so the mantissa of `1 + weight` holds it in units of 2**-23.
    """
    units = (weights + 1.0).to(tl.int32, bitcast=True) - 0x3F800000
    return tl.sum(units, 1).to(tl.float32) * 2.0**-23


@triton.jit
def _cached(cells: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    states = tl.load(cells, mask, other=0.0)
    if cells.dtype.element_ty == tl.uint8:
        states = fp8.decode(states)
    if cells.dtype.element_ty.primitive_bitwidth == 8:  # From float16 straight to bfloat16 is slow, or missing.
        states = states.to(tl.float16).to(tl.float32)
    return states.to(dtype)
