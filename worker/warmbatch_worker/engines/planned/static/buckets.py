"""The shapes that a pass through the model may have."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE

WORKSPACE = 2**31  # Bytes, for the context of one layer's attention and its scores.

_FEWEST_TOKENS = 4
_FEWEST_BLOCKS = 2  # Dynamo would trace a size of 1 apart from the others.
# Up to these sizes, reading the weights takes most of a pass, so padding costs little.
_FEW_TOKENS = 64
_FEW_OWN_BLOCKS = 128
# The arithmetic of attention to the context, against that of the linear layers.
_NEGLIGIBLE_WORK = 0.05
_MOST_WORK = 5
_READING_COST = 40  # Reading a key costs as much as so many queries of it.


class PassShape(NamedTuple):
    tokens: int
    own_blocks: int  # How many blocks a decode pass reads in place. It is 0 for a prefill pass.
    context_blocks: int  # How many blocks are gathered, for all the tokens to attend to.

    @property
    def keys(self) -> int:
        """The number of keys that all the tokens attend to."""
        return self.context_blocks * STATIC_BLOCK_SIZE + (0 if self.own_blocks else self.tokens)


@dataclass(frozen=True, kw_only=True)
class BucketLimits:
    tokens: int  # The most that a step has.
    rows: int
    row_blocks: int  # The most blocks that one row can fill.
    cache_blocks: int
    key_bytes: int  # The working memory for one key of the context.
    pair_bytes: int  # The working memory for one query and one key.
    pair_work: float  # The arithmetic of one query and one key, against that of a token's linear layers.


def ladder(largest: int) -> list[int]:
    """Return bucket sizes up to `largest`. They double up to 16, and then grow by a half and a third in turn."""
    return _sizes(_FEWEST_TOKENS, largest, finer_from=16)


def at_least(sizes: list[int], size: int) -> int:
    """Return the smallest of the sorted sizes that holds `size`."""
    return sizes[bisect_left(sizes, size)]


class Buckets:
    def __init__(self, limits: BucketLimits) -> None:
        self._limits = limits
        self.rows = min(limits.rows, limits.tokens)  # The most tokens in a decode pass.
        self.shapes = sorted(
            {*self._decode_shapes(), *self._prefill_shapes()}, key=lambda shape: (self._cost(shape), shape)
        )

    def cheapest(self, needed: PassShape) -> PassShape | None:
        """Return the cheapest shape of the same kind that holds what is needed, if any does."""
        fitting = (
            shape
            for shape in self.shapes
            if shape.tokens >= needed.tokens
            and shape.context_blocks >= needed.context_blocks
            and shape.own_blocks >= needed.own_blocks
            and bool(shape.own_blocks) == bool(needed.own_blocks)
        )
        return next(fitting, None)

    def cut(self, tokens: int) -> int:
        """Return how many tokens to split off a pass that fits no shape: about half, and a full bucket if possible."""
        return max((shape.tokens for shape in self.shapes if shape.tokens <= (tokens + 1) // 2), default=1)

    def work(self, tokens: int, pairs: int) -> float:
        """Return the arithmetic of that many tokens and query-key pairs, in units of a token's linear layers."""
        return tokens + pairs * self._limits.pair_work

    def work_of(self, shape: PassShape) -> float:
        return self.work(shape.tokens, shape.own_blocks * STATIC_BLOCK_SIZE + shape.tokens * shape.keys)

    def _cost(self, shape: PassShape) -> float:
        slots = (shape.own_blocks + shape.context_blocks) * STATIC_BLOCK_SIZE
        return self.work_of(shape) + self.work(0, slots * _READING_COST)

    def _decode_shapes(self) -> Iterator[PassShape]:
        limits = self._limits
        for tokens in _token_sizes(self.rows, finer_from=None):
            most_own = min(tokens * limits.row_blocks, limits.cache_blocks)
            # A shared block has two readers or more.
            most_shared = max(limits.row_blocks, min(self._most_context(tokens, 0), tokens // 2 * limits.row_blocks))
            fewest, *larger = self._context_sizes(most_shared)
            for own in _sizes(max(tokens, _FEWEST_BLOCKS), most_own, finer_from=_FEW_OWN_BLOCKS):
                yield PassShape(tokens, own, fewest)
            for own in _sizes(max(tokens, _FEWEST_BLOCKS), most_own):
                yield from (PassShape(tokens, own, shared) for shared in larger)

    def _prefill_shapes(self) -> Iterator[PassShape]:
        limits = self._limits
        lengths = _token_sizes(limits.tokens, finer_from=2 * _FEW_TOKENS)
        # It holds any token, whatever the memory. Each row that was admitted in the step may lend it a part of a block.
        yield PassShape(lengths[0], 0, min(limits.row_blocks + limits.rows, limits.cache_blocks))
        for tokens in lengths:
            if (most := self._most_context(tokens, tokens)) >= _FEWEST_BLOCKS:
                yield from (PassShape(tokens, 0, blocks) for blocks in self._context_sizes(most))

    def _most_context(self, tokens: int, new_keys: int) -> int:
        """Return how many blocks that many tokens may attend to together. More rows' blocks are cheaper apart."""
        limits = self._limits
        fitting = WORKSPACE // (tokens * limits.pair_bytes + limits.key_bytes) - new_keys
        worthwhile = max(2 * limits.row_blocks, int(_MOST_WORK / limits.pair_work) // STATIC_BLOCK_SIZE)
        return min(fitting // STATIC_BLOCK_SIZE, worthwhile)

    def _context_sizes(self, most: int) -> list[int]:
        fewest = _FEWEST_BLOCKS
        while 2 * fewest * STATIC_BLOCK_SIZE * self._limits.pair_work <= _NEGLIGIBLE_WORK:
            fewest *= 2
        return _sizes(fewest, min(max(most, _FEWEST_BLOCKS), self._limits.cache_blocks), factor=4)


def _token_sizes(largest: int, finer_from: int | None) -> list[int]:
    few = _sizes(_FEWEST_TOKENS, min(_FEW_TOKENS, largest), factor=4)
    return sorted({*few, *_sizes(_FEW_TOKENS, largest, finer_from=finer_from)})


def _sizes(first: int, largest: int, factor: int = 2, finer_from: int | None = None) -> list[int]:
    """Return sizes that grow by `factor` up to `largest`, and by a half and a third in turn from `finer_from` on."""
    sizes = [first]
    while (last := sizes[-1]) < largest:
        if finer_from is None or last < finer_from:
            sizes.append(factor * last)
        elif last % 3 == 0:
            sizes.append(last * 4 // 3)
        else:
            sizes.append(last * 3 // 2)
    return [*sizes[:-1], largest]
