"""Divides a step into passes that fit the buckets: the rows that decode first, and then all other tokens."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE
from warmbatch_worker.engines.planned.layout import Integers, PendingCopies, StepLayout
from warmbatch_worker.engines.planned.static.buckets import Buckets, PassShape
from warmbatch_worker.engines.planned.static.context import PassContext, Segment, SequencePath, context_of

_NONE = np.zeros(0, np.int64)


class OwnBlocks(NamedTuple):
    """The blocks that only one of the decoding rows attends to."""

    blocks: Integers
    readers: Integers  # That row's token, as an index into the step's.
    newest: Integers  # That token's position, counted from the block's start.


class Pass(NamedTuple):
    shape: PassShape
    tokens: Integers  # Indices into the step's, in ascending order.
    context: PassContext  # Its ranks are by token.


class StepPlan:
    def __init__(self, layout: StepLayout, copies: PendingCopies, buckets: Buckets) -> None:
        self._layout = layout
        self._copies = copies
        self._buckets = buckets
        last_tokens = np.flatnonzero(np.diff(layout.spans, append=len(layout.tables)))
        is_seen = np.arange(layout.tables.shape[1]) * STATIC_BLOCK_SIZE <= layout.positions[last_tokens, None]
        spans = self._decoding_spans(is_seen)
        decoding = last_tokens[spans]

        tables = layout.tables[spans]
        is_seen = is_seen[spans]
        readers = np.bincount(tables[is_seen], minlength=layout.tables.max() + 1)
        is_shared = is_seen & (readers[tables] > 1)
        rows, columns = np.nonzero(is_seen & ~is_shared)
        self.own = OwnBlocks(
            blocks=tables[rows, columns],
            readers=decoding[rows],
            newest=layout.positions[decoding[rows]] - columns * STATIC_BLOCK_SIZE,
        )
        path_through = cache(lambda blocks: self._path(blocks, len(blocks) * STATIC_BLOCK_SIZE))
        self._shared_paths = {
            token: path_through(tuple(table[:count]))
            for token, table, count in zip(decoding.tolist(), tables.tolist(), is_shared.sum(1).tolist(), strict=True)
        }
        others = np.setdiff1d(np.arange(len(layout.spans)), decoding)
        self.decode_passes = self._passes(decoding, len(self.own.blocks), self._decode_context)
        self.prefill_passes = self._passes(others, 0, self._prefill_context)

    def _decoding_spans(self, is_seen: NDArray[np.bool_]) -> Integers:
        """Return the spans of one token whose blocks nothing else changes in this step. They can run first."""
        layout = self._layout
        targets = layout.copies[:, 1]
        changed = np.concatenate([layout.slots // STATIC_BLOCK_SIZE, targets])
        changes = np.bincount(changed, minlength=layout.tables.max() + 1)
        return np.flatnonzero((changes[layout.tables] * is_seen).sum(1) == 1)[: self._buckets.rows]

    def _passes(self, tokens: Integers, own_blocks: int, context_for: Callable[[Integers], PassContext]) -> list[Pass]:
        """Cut tokens into passes. A token sees only what earlier tokens write, so they can be cut anywhere."""
        if not len(tokens):
            return []
        context = context_for(tokens)
        if shape := self._buckets.cheapest(PassShape(len(tokens), own_blocks, len(context.blocks))):
            return [Pass(shape, tokens, context)]
        assert len(tokens) > 1
        parts = np.split(tokens, [self._buckets.cut(len(tokens))])
        return [each for part in parts for each in self._passes(part, own_blocks, context_for)]

    def _decode_context(self, tokens: Integers) -> PassContext:
        return context_of([self._shared_paths[token] for token in tokens.tolist()], _NONE)

    def _prefill_context(self, tokens: Integers) -> PassContext:
        layout = self._layout
        spans, counts = np.unique(layout.spans[tokens], return_counts=True)
        stops = layout.positions[tokens[counts.cumsum() - 1]] + 1
        paths = list(map(self._path, map(tuple, layout.tables[spans].tolist()), stops.tolist()))
        context = context_of(paths, layout.slots[tokens])
        return context._replace(ranks=context.ranks.repeat(counts))

    def _path(self, blocks: tuple[int, ...], stop: int) -> SequencePath:
        """Return where a sequence's positions before `stop` are read. A pending copy is read at its source."""
        return tuple(
            Segment(start + begin, origin, min(start + end, stop))
            for start, block in zip(range(0, stop, STATIC_BLOCK_SIZE), blocks, strict=False)
            for origin, begin, end in self._copies.parts_of(block)
            if start + begin < stop
        )
