"""The shapes that a pass through the model may have, and how a step is cut into passes that fit them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.torch_backend.work_items import GROUP, BlockMap

_FEWEST_TOKENS = 4
_OWN_BLOCKS = 3  # Single work items for each row, in the shapes that have groups too.
# Estimates for choosing between shapes.
_PASS_COST = 32  # Reading the weights costs as much as computing so many tokens.
_READING_COST = 4  # Reading a block costs as much as so many queries of it.


class PassShape(NamedTuple):
    tokens: int
    singles: int  # Work items of one query.
    groups: int  # Work items of a group of queries.


class Pass(NamedTuple):
    tokens: slice  # Which of the step's tokens the pass takes.
    block_map: BlockMap
    shape: PassShape


@dataclass(frozen=True)
class BucketLimits:
    tokens: int  # The most that a step has.
    rows: int
    row_blocks: int  # The most blocks that one row can fill.
    cache_blocks: int
    max_work_items: int  # How many single work items the working memory holds.
    group_size: float  # The memory of a group's work item, in single ones.
    pair_work: float  # The arithmetic of one query and one key, against that of a token's linear layers.


def ladder(largest: int) -> list[int]:
    """Return bucket sizes up to `largest`. They double up to 16, and then grow by a half and a third in turn."""
    sizes = [_FEWEST_TOKENS]
    while (last := sizes[-1]) < largest:
        if last < 16:
            sizes.append(2 * last)
        elif last % 3 == 0:
            sizes.append(last * 4 // 3)
        else:
            sizes.append(last * 3 // 2)
    return [*sizes[:-1], largest]


def at_least(sizes: list[int], size: int) -> int:
    """Return the smallest of the sorted sizes that holds `size`."""
    return sizes[bisect_left(sizes, size)]


class Buckets:
    def __init__(self, limits: BucketLimits) -> None:
        self._limits = limits
        self.shapes = sorted(set(_shapes(limits)), key=lambda shape: (self._cost(shape), shape))
        self._lengths = sorted({shape.tokens for shape in self.shapes})

    def passes(self, layout: StepLayout) -> list[Pass]:
        """Cut a step into passes. A token sees only what earlier tokens write, so it can be cut anywhere."""
        length = len(layout.spans)
        choices = [self._cut(layout, 0, length)]
        # Rows that decode come first. Their work items are mostly single, and those of prompts are not.
        decoding = int((layout.spans == range(length)).sum())
        if 1 < decoding < length:
            choices.append(self._cut(layout, 0, decoding - 1) + self._cut(layout, decoding - 1, length))
        return min(choices, key=lambda passes: sum(self._cost(each.shape) for each in passes))

    def work(self, tokens: int, pairs: int) -> float:
        """Return the arithmetic of that many tokens and query-key pairs, in units of a token's linear layers."""
        return tokens + pairs * self._limits.pair_work

    def work_of(self, shape: PassShape) -> float:
        return self.work(shape.tokens, (shape.singles + GROUP * shape.groups) * BLOCK_SIZE)

    def _cost(self, shape: PassShape) -> float:
        return self.work_of(shape) + self.work(_PASS_COST, (shape.singles + shape.groups) * BLOCK_SIZE * _READING_COST)

    def _cut(self, layout: StepLayout, start: int, end: int) -> list[Pass]:
        block_map = BlockMap(layout, slice(start, end))
        length = end - start
        for shape in self.shapes:
            if length <= shape.tokens and block_map.singles_left(shape.groups) <= shape.singles:
                return [Pass(slice(start, end), block_map, shape)]
        assert length > 1
        cut = start + max((each for each in self._lengths if each <= length // 2), default=1)
        return self._cut(layout, start, cut) + self._cut(layout, cut, end)


def _shapes(limits: BucketLimits) -> Iterator[PassShape]:
    lengths = ladder(limits.tokens)
    yield PassShape(lengths[0], lengths[0] * limits.row_blocks, 0)  # It holds any token, whatever the memory.
    for tokens in lengths:
        rows = min(tokens, limits.rows)
        if tokens <= at_least(lengths, min(limits.rows, limits.tokens)):
            for depth in _depths(2, limits.row_blocks):
                yield PassShape(tokens, min(rows * depth, limits.cache_blocks, limits.max_work_items), 0)
        if tokens >= GROUP:
            singles = min(rows * _OWN_BLOCKS, limits.max_work_items // 2)
            room = int((limits.max_work_items - singles) / limits.group_size)
            for depth in _depths(4, limits.row_blocks + 2):  # Runs are not all full.
                yield PassShape(tokens, singles, min(tokens * depth // GROUP, room))


def _depths(first: int, last: int) -> Iterator[int]:
    """Yield numbers of blocks for a token. They triple, since each costs a graph and attention is the smaller cost."""
    while 3 * first <= 2 * last:
        yield first
        first *= 3
    yield last
