"""A step as arrays, worked out once for all layers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmbatch_worker.engines.planned.backend import BLOCK_SIZE
from warmbatch_worker.engines.planned.step import Step

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class StepLayout:
    positions: Integers  # Per token.
    spans: Integers  # Per token: its row of `tables`.
    slots: Integers  # Per token: block * BLOCK_SIZE + offset.
    adapters: Integers  # Per token.
    tables: Integers  # [spans, blocks], padded with -1.
    copies: Integers  # [copies, 3]: source, target, length.

    @classmethod
    def of(cls, step: Step) -> "StepLayout":
        tables = np.full((len(step.spans), max(len(span.blocks) for span in step.spans)), -1, np.int64)
        for row, span in enumerate(step.spans):
            tables[row, : len(span.blocks)] = span.blocks
        starts, lengths = np.array([span[:2] for span in step.spans], np.int64).T
        spans = np.repeat(np.arange(len(step.spans), dtype=np.int64), lengths)
        positions = np.arange(len(spans)) + (starts + lengths - lengths.cumsum())[spans]
        slots = tables[spans, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        adapters = np.array([span.adapter for span in step.spans], np.int64)[spans]
        copies = np.array(step.copies, np.int64).reshape(-1, 3)
        return cls(positions=positions, spans=spans, slots=slots, adapters=adapters, tables=tables, copies=copies)
