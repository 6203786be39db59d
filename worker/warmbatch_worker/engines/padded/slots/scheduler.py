"""Decides which sequences get a slot, and what the next step computes. It handles no tensor."""

from typing import NamedTuple

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.padded.batching import num_tokens, remaining
from warmbatch_worker.engines.padded.slots.shapes import CacheLayout, DecodeShape, SlotShapes

_FREE_SHARE = 8  # New rows wait until one slot in this many is free, so that a prefill pass is worth its cost.
_PATIENCE = 4  # How many full batches may overtake a row that needs longer slots.


class PrefillPass(NamedTuple):
    """Prompts that are laid end to end. Each lacks its last token, which the next decode step reads."""

    length: int
    slot_length: int
    prompts: dict[int, list[int]]  # By slot.


class DecodeStep(NamedTuple):
    shape: DecodeShape
    tokens: list[int]  # By slot, like `positions`. A free slot has 0 in both.
    positions: list[int]


class SlotScheduler:
    def __init__(self, shapes: SlotShapes, packs_prompts: bool) -> None:
        """Without `packs_prompts`, a prefill pass holds one prompt."""
        self._shapes = shapes
        self._packs_prompts = packs_prompts
        self.layout = shapes.layouts[0]
        self.waiting: list[Sequence] = []
        self.running: dict[Sequence, int] = {}  # The value is the slot.
        self._to_prefill: list[Sequence] = []  # Longest first.
        self._overtaken = 0

    def admit(self) -> list[Sequence]:
        """Give free slots to waiting sequences, and return those. The layout changes only while no slot is taken."""
        if not self.waiting or self._to_prefill:
            return []
        if not self.running:
            self.layout = self._layout_for(self.waiting[0])
            self._overtaken = 0
        free = sorted(set(range(self.layout.slots)).difference(self.running.values()))
        if len(free) < min(len(self.waiting), max(1, self.layout.slots // _FREE_SHARE)):
            return []
        admitted = self._candidates()[: len(free)]
        if admitted and admitted[0] is not self.waiting[0]:
            self._overtaken += len(admitted)
        # The longest answers get the first slots, so that the batch shrinks from its end.
        self.running.update(zip(sorted(admitted, key=remaining, reverse=True), free, strict=False))
        self.waiting = [sequence for sequence in self.waiting if sequence not in self.running]
        self._to_prefill = sorted((each for each in admitted if num_tokens(each) > 1), key=num_tokens, reverse=True)
        return admitted

    def next_prefill(self) -> PrefillPass | None:
        """Take the longest prompt that is not in the cache yet, and those that fit beside it."""
        if not self._to_prefill:
            return None
        longest = self._shapes.prefill_length(num_tokens(self._to_prefill[0]) - 1)
        room = max(longest, self._shapes.limits.prefill_tokens)
        prompts: dict[int, list[int]] = {}
        for sequence in self._to_prefill:
            if num_tokens(sequence) - 1 <= room and (self._packs_prompts or not prompts):
                prompts[self.running[sequence]] = (sequence.prompt + sequence.tokens)[:-1]
                room -= num_tokens(sequence) - 1
        self._to_prefill = [sequence for sequence in self._to_prefill if self.running[sequence] not in prompts]
        length = self._shapes.prefill_length(sum(map(len, prompts.values())))
        return PrefillPass(length, self.layout.length, prompts)

    def compact(self) -> list[tuple[int, int]]:
        """Move the rows together if that saves three quarters of a step's rows. Return each old and new slot."""
        rows = self._shapes.decode_shape(self.layout, len(self.running), tokens=1).rows
        if self._decode_shape().rows < 4 * rows:
            return []
        free = sorted(set(range(rows)).difference(self.running.values()))
        moved = dict(zip([sequence for sequence, slot in self.running.items() if slot >= rows], free, strict=False))
        moves = [(self.running[sequence], slot) for sequence, slot in moved.items()]
        self.running.update(moved)
        return moves

    def next_decode(self) -> tuple[DecodeStep, list[Sequence | None]]:
        """Return the step that gives each running sequence a token, and the sequence in each of its rows."""
        shape = self._decode_shape()
        step = DecodeStep(shape, tokens=[0] * shape.rows, positions=[0] * shape.rows)
        sequences: list[Sequence | None] = [None] * shape.rows
        for sequence, slot in self.running.items():
            step.tokens[slot] = (sequence.tokens or sequence.prompt)[-1]
            step.positions[slot] = num_tokens(sequence) - 1
            sequences[slot] = sequence
        return step, sequences

    def release(self) -> list[Sequence]:
        """Free the slots of finished sequences, and return those. One that has outgrown its slot waits again."""
        leaving = [each for each in self.running if each.finished or num_tokens(each) > self.layout.length]
        for sequence in leaving:
            del self.running[sequence]
        self.waiting += [sequence for sequence in leaving if not sequence.finished]
        return [sequence for sequence in leaving if sequence.finished]

    def preempt_all(self) -> None:
        """Make the running sequences wait again, ahead of the others. They keep their tokens."""
        self.waiting = [*self.running, *self.waiting]
        self.running.clear()
        self._to_prefill = []

    def abort(self, sequences: list[Sequence]) -> None:
        aborted = set(sequences)
        self.waiting = [sequence for sequence in self.waiting if sequence not in aborted]
        self._to_prefill = [sequence for sequence in self._to_prefill if sequence not in aborted]
        for sequence in sequences:
            self.running.pop(sequence, None)

    def _candidates(self) -> list[Sequence]:
        """Return the waiting sequences that may join, oldest first. With none, the batch runs out and makes way."""
        length = self.layout.length
        if self._overtaken >= _PATIENCE * self.layout.slots:
            return []
        if all(self._layout_for(sequence).length != length for sequence in (self.waiting[0], *self.running)):
            return []
        return [sequence for sequence in self.waiting if self._layout_for(sequence).length <= length]

    def _layout_for(self, sequence: Sequence) -> CacheLayout:
        return self._shapes.layout_for(num_tokens(sequence), remaining(sequence))

    def _decode_shape(self) -> DecodeShape:
        rows = 1 + max(self.running.values())
        return self._shapes.decode_shape(self.layout, rows, tokens=max(map(num_tokens, self.running)))
