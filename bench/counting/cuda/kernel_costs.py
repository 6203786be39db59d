"""What one launch of each Triton kernel moves and computes.

A launch moves each byte that it needs once, as a matrix product is taken to. What attention's tiles load again, which
the card's L2 cache should serve, is counted apart. A test holds these sums to the loads and stores that the kernel
makes in Triton's interpreter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.triton_backend.tiles import Run, Tile

ValuesOf = Callable[[Tensor], np.ndarray]  # Returns what a part of the step's inputs holds.


class KernelCost(NamedTuple):
    moved: int
    flops: int = 0
    loaded_again: int = 0


def kernel_cost(kernel: Any, arguments: Any, keywords: Any, values_of: ValuesOf) -> KernelCost:
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    name = kernel.fn.__name__
    if name == "_attend":
        return _attention_cost(given, values_of)
    if name == "_write":
        values = 2 * given["SIZE"] * int(np.count_nonzero(values_of(given["slots"])))
        return KernelCost(values * (given["key"].itemsize + given["cache"].itemsize))
    if name == "_copy":
        return KernelCost(2 * int(values_of(given["copies"])[0]) * given["SIZE"] * given["cache"].itemsize)
    if name == "_draw":  # Without cuts: the whole row, and then the parts with the likeliest and the drawn token.
        logits = given["logits"]
        return KernelCost(logits.nbytes + 2 * len(logits) * given["PART"] * logits.itemsize)
    return KernelCost(sum(each.nbytes for each in given.values() if isinstance(each, Tensor)))


def _attention_cost(given: dict[str, Any], values_of: ValuesOf) -> KernelCost:
    count, *fields = values_of(given["tiles"]).tolist()
    tiles = [Tile(*row) for row in _records(fields, Tile)[:count]]
    runs = [Run(*row) for row in _records(values_of(given["runs"]).tolist(), Run)[: _end_of_runs(tiles)]]
    members = values_of(given["members"])
    is_handed_over = values_of(given["handed_over"])
    tables = values_of(given["tables"])
    needed: dict[int, tuple[int, int]] = {}  # For each block, the offsets between which it is read.
    keys = chunks = tokens = handed_over = 0
    for tile in tiles:
        tokens += tile.end_member - tile.first_member
        handed_over += int(is_handed_over[members[tile.first_member : tile.end_member]].sum())
        for run in runs[tile.first_run : tile.end_run]:
            oldest = max(0, run.earliest - given["WINDOW"] + 1) if given["WINDOW"] else 0
            start = max(run.start, oldest - oldest % given["KEYS"])
            keys += max(0, run.stop - start)
            chunks += len(range(start, run.stop, given["KEYS"]))
            for first in range(start - start % BLOCK_SIZE, run.stop, BLOCK_SIZE) if start < run.stop else ():
                block = int(tables[run.table + first // BLOCK_SIZE])
                begin, end = needed.get(block, (BLOCK_SIZE, 0))
                needed[block] = min(begin, max(start - first, 0)), max(end, min(run.stop - first, BLOCK_SIZE))
    distinct_keys = sum(end - begin for begin, end in needed.values())
    heads = given["KV_HEADS"] * given["GROUP"]
    size = given["HEAD_SIZE"]
    key_bytes = 2 * given["KV_HEADS"] * size * given["cache"].itemsize
    ended = tokens if given["IS_NARROW"] else tokens - handed_over
    states = heads * ((tokens + ended) * size * given["query"].itemsize + handed_over * (size + 2) * 4)
    flops = chunks * given["KV_HEADS"] * 4 * given["LINES"] * given["KEYS"] * given["WIDTH"]
    return KernelCost(distinct_keys * key_bytes + states, flops, loaded_again=(keys - distinct_keys) * key_bytes)


def _records(values: list[int], kind: Any) -> list[list[int]]:
    size = len(kind._fields)
    return [values[start : start + size] for start in range(0, len(values), size)]


def _end_of_runs(tiles: list[Tile]) -> int:
    return max((tile.end_run for tile in tiles), default=0)
