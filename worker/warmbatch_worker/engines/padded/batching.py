"""Decides which waiting sequences make the next batch, and when a batch has become too empty to go on with."""

from typing import NamedTuple

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.padded.shapes import BatchShape

_PROMPT_TOKEN_COST = 0.5  # Relative to a generated token, which also reads the weights and the cache.


class PaddedBatch(NamedTuple):
    shape: BatchShape
    sequences: list[Sequence]


def num_tokens(sequence: Sequence) -> int:
    return len(sequence.prompt) + len(sequence.tokens)


def remaining(sequence: Sequence) -> int:
    return max(1, sequence.params.max_tokens - len(sequence.tokens))


class Batcher:
    def __init__(self, shapes: list[BatchShape], is_resumable: bool, same_ending: bool) -> None:
        """Without shapes, each sequence is a batch of exactly its size.

        With `same_ending`, which beam search needs, the rows of a batch share their token limit and end tokens.
        """
        self.shapes = shapes
        self.waiting: list[Sequence] = []
        self._is_resumable = is_resumable
        self._same_ending = same_ending

    def shapes_for(self, sequence: Sequence) -> list[BatchShape]:
        """Return the shapes of the smallest size that holds the sequence, fewest rows first."""
        if not self.shapes:
            return [BatchShape(1, num_tokens(sequence), remaining(sequence))]
        first = next((shape for shape in self.shapes if self._holds(shape, sequence)), None)
        return [shape for shape in self.shapes if first and shape[1:] == first[1:]]

    def add(self, sequences: list[Sequence]) -> None:
        # Longest first, so that shorter ones are left to fill the empty slots.
        self.waiting += sorted(
            sequences, key=lambda sequence: (-self.shapes_for(sequence)[0].prompt, -remaining(sequence))
        )

    def next_batch(self) -> PaddedBatch:
        """Take the oldest waiting sequence, and those most like it."""
        first = self.waiting[0]
        shapes = self.shapes_for(first)
        size = shapes[0]
        others = [s for s in self.waiting[1:] if self._holds(size, s) and self._ending(s) == self._ending(first)]
        is_smaller = {sequence: self.shapes_for(sequence)[0][1:] != size[1:] for sequence in others}
        others.sort(key=lambda sequence: (is_smaller[sequence], abs(remaining(sequence) - remaining(first))))
        fillers = sum(is_smaller.values())
        shape = _fitting(shapes, rows=1 + len(others) - fillers, fillers=fillers)
        sequences = [first, *others[: shape.rows - 1]]
        chosen = set(sequences)
        self.waiting = [sequence for sequence in self.waiting if sequence not in chosen]
        return PaddedBatch(shape, sequences)

    def should_regroup(self, shape: BatchShape, active: list[Sequence], empty_steps: int) -> bool:
        """Return whether the empty slots have cost as much as a new prefill of the active rows would."""
        if not self._is_resumable or 2 * len(active) > shape.rows:
            return False
        shapes = self.shapes_for(max(active, key=num_tokens))
        slots = len(active) if len(self.waiting) >= shape.rows else _fitting(shapes, len(active), 0).rows
        cost = slots * shapes[0].prompt * _PROMPT_TOKEN_COST
        saved = (shape.rows - slots) * max(map(remaining, active))
        return min(empty_steps, saved) > cost

    def _holds(self, shape: BatchShape, sequence: Sequence) -> bool:
        return shape.holds(num_tokens(sequence), 1 if self._is_resumable else remaining(sequence))

    def _ending(self, sequence: Sequence) -> tuple[int, frozenset[int]] | None:
        """Return what the sequence must have in common with the others of its batch."""
        if not self._same_ending:
            return None
        return sequence.params.max_tokens, sequence.params.end_tokens


def _fitting(shapes: list[BatchShape], rows: int, fillers: int) -> BatchShape:
    """Return the smallest shape that holds the rows, or one of half its size if it would be over a quarter empty.

    `fillers` is the number of sequences that would fit a smaller shape, but may take this one's empty slots.
    """
    at = next((at for at, shape in enumerate(shapes) if shape.rows >= rows), len(shapes) - 1)
    is_sparse = 4 * (rows + fillers) < 3 * shapes[at].rows
    if at > 0 and is_sparse and shapes[at - 1].rows >= shapes[at].rows // 2:
        return shapes[at - 1]
    return shapes[at]
