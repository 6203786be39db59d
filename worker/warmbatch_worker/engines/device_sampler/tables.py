"""Packs what a batch's rows ask for into the few arrays that the sampler uploads."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.sampler import GREEDY, LARGEST_FACTOR, SamplingArgs, banned_tokens, repetition_penalty
from warmbatch_worker.request import Sampling

Table = NDArray[np.float32]
Bits = NDArray[np.uint8]

# How many tokens of each row one scatter adjusts. A row with more than the largest takes several.
WIDTHS = (32, 256, 2048)
BIT_VALUES = 1 << np.arange(8, dtype=np.uint8)
_TOKEN, _BIAS, _REPETITION, _SUBTRACTED = range(4)


def args_table(row_args: list[SamplingArgs], rows: int, vocabulary: int) -> Table:
    """Return a row for each `SamplingArgs`, and greedy ones as padding. A `top_k` that cuts nothing becomes 0."""
    padded = row_args + [GREEDY] * (rows - len(row_args))
    table = np.fromiter(chain.from_iterable(padded), np.float64).reshape(rows, -1)
    temperature, top_k = table.T[:2]
    temperature.clip(max=LARGEST_FACTOR, out=temperature)
    top_k[top_k >= vocabulary] = 0
    return table.astype(np.float32)


def neutral_adjustments(rows: int, width: int, vocabulary: int) -> Table:
    """Return a table for `operations.adjust` in which every entry is unused."""
    table = np.zeros((4, rows, width), np.float32)
    table[_TOKEN] = vocabulary + np.arange(width)
    table[_REPETITION] = 1
    return table


def all_allowed(rows: int, vocabulary: int) -> Bits:
    return np.full((rows, -(-vocabulary // 8)), 0xFF, np.uint8)


class RowTables:
    """Builds the tables of a step. It remembers each sequence's part, so a step costs the host only the new tokens."""

    def __init__(self, widths: tuple[int, ...] = WIDTHS) -> None:
        self._widths = widths
        self._states: WeakKeyDictionary[Sequence, _RowState] = WeakKeyDictionary()

    def adjustments(self, sequences: dict[int, Sequence], rows: int, vocabulary: int) -> Iterator[Table]:
        """Yield the tables of bias and penalties: none if no row has any, and usually one."""
        entries = {
            row: self._state(sequence, vocabulary).entries(sequence.tokens)
            for row, sequence in sequences.items()
            if sequence.params.sampling.logit_bias or _has_penalty(sequence.params.sampling)
        }
        longest = max((own.shape[1] for own in entries.values()), default=0)
        widest = self._widths[-1]
        for start in range(0, longest, widest):
            width = next((width for width in self._widths if width >= longest - start), widest)
            table = neutral_adjustments(rows, width, vocabulary)
            for row, own in entries.items():
                part = own[:, start : start + width]
                table[:, row, : part.shape[1]] = part
            yield table

    def allowed(self, sequences: dict[int, Sequence], rows: int, vocabulary: int) -> Bits | None:
        """Return a bit for each row and token that says whether it may come next, or None if all may."""
        masks = {row: self._mask(sequence, vocabulary) for row, sequence in sequences.items()}
        if all(mask is None for mask in masks.values()):
            return None
        bits = all_allowed(rows, vocabulary)
        for row, mask in masks.items():
            if mask is not None:
                bits[row] = mask
        return bits

    def _mask(self, sequence: Sequence, vocabulary: int) -> Bits | None:
        masks = []
        if sequence.params.sampling.allowed_token_ids is not None:
            masks.append(self._state(sequence, vocabulary).allowed_tokens)
        if banned := banned_tokens(sequence):
            masks.append(~_bits_of(banned, vocabulary))
        if sequence.grammar_state and sequence.grammar_state.is_masking:
            masks.append(np.packbits(sequence.grammar_state.token_mask(), bitorder="little"))
        return np.bitwise_and.reduce(masks) if masks else None

    def _state(self, sequence: Sequence, vocabulary: int) -> "_RowState":
        if sequence not in self._states:
            self._states[sequence] = _RowState(sequence.params.sampling, sequence.own_prompt, vocabulary)
        return self._states[sequence]


class _RowState:
    """One sequence's allowed tokens, and an entry for each token that its bias or a penalty changes."""

    def __init__(self, sampling: Sampling, prompt: list[int], vocabulary: int) -> None:
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._repetition = repetition_penalty(sampling)
        self._counts: dict[int, int] = {}
        self._counted = 0
        seen = dict.fromkeys(prompt if self._repetition != 1 else ())
        self._columns = {token: column for column, token in enumerate(seen | sampling.logit_bias)}
        self._entries = np.zeros((4, len(self._columns)), np.float32)
        self._entries[_TOKEN] = list(self._columns)
        self._entries[_BIAS, [self._columns[token] for token in sampling.logit_bias]] = [*sampling.logit_bias.values()]
        self._entries[_REPETITION] = 1
        self._entries[_REPETITION, : len(seen)] = self._repetition

    @cached_property
    def allowed_tokens(self) -> Bits:
        return _bits_of(self._sampling.allowed_token_ids or [], self._vocabulary)

    def entries(self, answer: list[int]) -> Table:
        """Return `[4, tokens]`, once the answer's new tokens are counted. An answer only ever grows."""
        if _has_penalty(self._sampling):
            for token in answer[self._counted :]:
                self._count(token)
            self._counted = len(answer)
        return self._entries[:, : len(self._columns)]

    def _count(self, token: int) -> None:
        column = self._columns.setdefault(token, len(self._columns))
        if column == self._entries.shape[1]:
            self._entries = np.hstack([self._entries, np.zeros((4, WIDTHS[1]), np.float32)])
        count = self._counts[token] = self._counts.get(token, 0) + 1
        self._entries[_TOKEN, column] = token
        self._entries[_REPETITION, column] = self._repetition
        self._entries[_SUBTRACTED, column] = self._sampling.presence_penalty + self._sampling.frequency_penalty * count


def _has_penalty(sampling: Sampling) -> bool:
    return sampling.repetition_penalty != 1 or bool(sampling.frequency_penalty or sampling.presence_penalty)


def _bits_of(tokens: list[int], vocabulary: int) -> Bits:
    mask = np.zeros(vocabulary, np.bool_)
    mask[tokens] = True
    return np.packbits(mask, bitorder="little")
