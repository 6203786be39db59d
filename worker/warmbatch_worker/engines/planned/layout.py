"""A step as arrays, worked out once for all layers."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from warmbatch_worker.engines.planned.step import Step

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class StepLayout:
    positions: Integers  # Per token.
    horizons: Integers  # Per token: the last position that it sees. That is its own, except in some models' images.
    spans: Integers  # Per token: its row of `tables`.
    slots: Integers  # Per token: block * block_size + offset.
    adapters: Integers  # Per token.
    tables: Integers  # [spans, blocks], padded with -1.
    copies: Integers  # [copies, 3]: source, target, length.

    @classmethod
    def of(cls, step: Step, block_size: int) -> "StepLayout":
        starts, lengths, blocks, span_adapters, _ = zip(*step.spans, strict=True)
        widths = np.array(list(map(len, blocks)))
        tables = np.full((len(blocks), widths.max()), -1, np.int64)
        tables[np.arange(widths.max()) < widths[:, None]] = np.fromiter(chain.from_iterable(blocks), np.int64)
        spans = np.repeat(np.arange(len(step.spans), dtype=np.int64), lengths)
        positions = np.arange(len(spans)) + (np.add(starts, lengths) - np.cumsum(lengths))[spans]
        slots = tables[spans, positions // block_size] * block_size + positions % block_size
        adapters = np.array(span_adapters, np.int64)[spans]
        copies = np.array(step.copies, np.int64).reshape(-1, 3)
        return cls(
            positions=positions,
            horizons=_horizons(step, positions, spans),
            spans=spans,
            slots=slots,
            adapters=adapters,
            tables=tables,
            copies=copies,
        )

    def by_group(self, step: Step, groups: int, block_size: int) -> "list[StepLayout]":
        """Return the layout for each group of layers, with that group's pages in place of the blocks."""
        if step.pages is not None:
            return [self._in_pages(np.asarray(pages), block_size) for pages in step.pages]
        if groups == 1:
            return [self]
        blocks = np.arange(max(self.tables.max(), self.copies[:, :2].max(initial=0)) + 1)
        return [self._in_pages(blocks * groups + group, block_size) for group in range(groups)]

    def _in_pages(self, pages: Integers, block_size: int) -> "StepLayout":
        return replace(
            self,
            slots=pages[self.slots // block_size] * block_size + self.slots % block_size,
            tables=pages[self.tables],  # Nothing reads the padding, nor a page that has been freed.
            copies=np.column_stack([pages[self.copies[:, :2]], self.copies[:, 2]]),
        )


def _horizons(step: Step, positions: Integers, spans: Integers) -> Integers:
    horizons = positions
    for number, span in enumerate(step.spans):
        for run in span.images.whole_runs if span.images else ():
            is_within = (spans == number) & (run.start <= positions) & (positions < run.stop)
            horizons = np.where(is_within, run.stop - 1, horizons)
    return horizons


class PendingCopies:
    """A step's block copies, which are made after it. Until then, attention reads the slots of the original."""

    def __init__(self, layout: StepLayout, block_size: int) -> None:
        self._block_size = block_size
        self._origins: dict[int, Integers] = {}  # For each target, the slots that its own are read from.
        for source, target, length in layout.copies.tolist():
            self._origins[target] = np.concatenate([self._slots(source)[:length], self._slots(target)[length:]])

    def slots_of(self, blocks: Integers) -> Integers:
        """Return `[blocks, block_size]`: where each slot of those blocks is read."""
        slots = slots_of_blocks(blocks, self._block_size)
        for at in np.flatnonzero(np.isin(blocks, list(self._origins))):
            slots[at] = self._origins[blocks[at]]
        return slots

    def parts_of(self, block: int) -> list[tuple[int, int, int]]:
        """Return the blocks in which one is read, each with the offsets at which its part begins and ends."""
        if block not in self._origins:
            return [(block, 0, self._block_size)]
        origins = self._origins[block] // self._block_size
        begins = np.flatnonzero(np.diff(origins, prepend=-1)).tolist()
        return list(zip(origins[begins].tolist(), begins, [*begins[1:], self._block_size], strict=True))

    def pairs(self) -> Integers:
        """Return `[2, slots]`: the target slots, and their sources."""
        targets = np.array(list(self._origins), np.int64)
        both = np.stack([slots_of_blocks(targets, self._block_size), self.slots_of(targets)])
        pairs: Integers = both[:, both[0] != both[1]]
        return pairs

    def _slots(self, block: int) -> Integers:
        return self._origins.get(block, slots_of_blocks(np.array(block), self._block_size))


def slots_of_blocks(blocks: Integers, block_size: int) -> Integers:
    return blocks[..., None] * block_size + np.arange(block_size)
