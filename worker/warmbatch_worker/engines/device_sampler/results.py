"""Reads the one table that the sampler sends to the host.

A row has a flag for finite logits, its token, and then the columns of `operations.score` if any row wants a score.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import Tensor

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.engines.device_sampler.tables import Table
from warmbatch_worker.engines.sampler import append_tokens, has_logit_processing
from warmbatch_worker.engines.transfers import Download
from warmbatch_worker.errors import not_finite

# `topk` breaks ties differently for each k. So every row takes its alternatives from this many, the API's most.
ALTERNATIVES = 20


@dataclass(frozen=True)
class Results:
    download: Download
    counts: dict[int, int]  # For each row that wants a score: its number of alternatives.
    vocabulary: int

    def read(self, rows: list[int]) -> tuple[list[int], dict[int, Score]]:
        """Wait for the table, and return those rows' tokens, and their scores by row."""
        table = self.download.wait()
        check_finite(table, rows)
        sizes = topk_sizes(self.counts.values(), self.vocabulary)
        scores = {row: self._score(table[row, 2:], self.counts[row], sizes) for row in rows if row in self.counts}
        return table[rows, 1].astype(int).tolist(), scores

    def _score(self, columns: Table, count: int, sizes: list[int]) -> Score:
        alternatives = []
        if count:
            size = _topk_size(count, self.vocabulary)
            start = 2 + 2 * sum(sizes[: sizes.index(size)])
            ids, values = columns[start : start + 2 * size].reshape(2, size)[:, :count]
            alternatives = list(zip(ids.astype(int).tolist(), values.tolist(), strict=True))
        return Score(float(columns[0]), int(columns[1]), alternatives)


class PendingTokens:
    """Tokens that the device is sampling. `ids` has a valid one for every row of the logits, on the device."""

    def __init__(self, ids: Tensor, sequences: dict[int, Sequence], results: Results) -> None:
        self.ids = ids
        self._sequences = sequences
        self._results = results

    def drop(self, sequences: Collection[Sequence]) -> None:
        self._sequences = {row: sequence for row, sequence in self._sequences.items() if sequence not in sequences}

    def append(self) -> dict[Sequence, int]:
        """Wait for the tokens, append each to its sequence, and return them."""
        rows = list(self._sequences)
        sequences = list(self._sequences.values())
        tokens, scores = self._results.read(rows)
        for sequence, token in zip(sequences, tokens, strict=True):
            if token < 0 and not has_logit_processing(sequence):  # Then the model itself left no token.
                raise not_finite()
        append_tokens(sequences, tokens, {number: scores[row] for number, row in enumerate(rows) if row in scores})
        return dict(zip(sequences, tokens, strict=True))


def check_finite(table: Table, rows: list[int]) -> None:
    if not table[rows, 0].all():
        raise not_finite()


def topk_sizes(counts: Iterable[int], vocabulary: int) -> list[int]:
    return sorted({_topk_size(count, vocabulary) for count in counts if count})


def _topk_size(count: int, vocabulary: int) -> int:
    return min(max(count, ALTERNATIVES), vocabulary)
