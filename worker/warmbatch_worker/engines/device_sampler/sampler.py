"""Runs the sampler's stages on the logits' device, and reads their results back in one transfer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.engines.base import Score, Sequence
from warmbatch_worker.engines.device_sampler import operations
from warmbatch_worker.engines.device_sampler.tables import (
    BIT_VALUES,
    WIDTHS,
    RowTables,
    Table,
    all_allowed,
    args_table,
    neutral_adjustments,
)
from warmbatch_worker.engines.sampler import (
    GREEDY,
    SamplingArgs,
    append_tokens,
    by_row,
    has_logit_processing,
    sampling_args,
    tokens_to_score,
)
from warmbatch_worker.errors import not_finite

# `topk` breaks ties differently for each k. So every row takes its alternatives from this many, the API's most.
_ALTERNATIVES = 20


class DeviceSampler:
    """A `Sampler` that waits for the device once in a call, and never changes the logits that it is given.

    A batch runs only the stages that its rows need. `boundary` ends a lazy graph after each, so a device that compiles
    needs a graph for each stage, and not for each combination of them.
    """

    def __init__(self, boundary: Callable[[], object] = lambda: None) -> None:
        self._boundary = boundary
        self._tables = RowTables()

    @torch.no_grad()
    def warm_up(self, logits: Tensor) -> None:
        rows, vocabulary = logits.shape
        finite = self._check(logits)
        allowed = all_allowed(rows, vocabulary)
        for each in (logits, self._rule_out(logits, allowed)):  # As they are given, and as a stage leaves them.
            for width in WIDTHS:
                self._stage(operations.adjust, each, _upload(neutral_adjustments(rows, width, vocabulary), each))
            self._rule_out(each, allowed)
            self._stage(each.to, logits.dtype)
            self._draw(each, [SamplingArgs(temperature=1.0)])
        self._read(finite)
        self._draw(logits, [SamplingArgs(temperature=1.0, top_p=0.5)])
        tokens = self._draw(logits, [SamplingArgs(temperature=1.0, top_k=1)])
        self._read(finite, tokens)
        ids = self._stage(operations.token_ids, tokens, vocabulary)
        for count in (0, _ALTERNATIVES):
            self._read(finite, tokens, self._stage(operations.score, logits, ids, _topk_sizes([count], vocabulary)))

    @torch.no_grad()
    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Tensor:
        active = by_row(sequences)
        finite = self._check(logits)
        row_args = [sampling_args(sequence) if sequence else GREEDY for sequence in sequences]
        tokens = self._draw(self._process(logits, active), row_args)
        ids = self._stage(operations.token_ids, tokens, logits.shape[1])
        counts = {row: count for row, sequence in active.items() if (count := sequence.params.logprobs) is not None}
        results, scores = self._read_with_scores(logits, finite, tokens, ids, counts)
        _check_finite(results, list(active))
        drawn = results[list(active), 1].astype(int).tolist()
        for sequence, token in zip(active.values(), drawn, strict=True):
            if token < 0 and not has_logit_processing(sequence):  # Then the model itself left no token.
                raise not_finite()
        append_tokens(
            list(active.values()), drawn, {number: scores[row] for number, row in enumerate(active) if row in scores}
        )
        return ids

    @torch.no_grad()
    def draw(self, logits: Tensor, row_args: list[SamplingArgs]) -> list[int]:
        finite = self._check(logits)
        results = self._read(finite, self._draw(logits, row_args))
        _check_finite(results, list(range(len(row_args))))
        return list(results[: len(row_args), 1].astype(int).tolist())

    @torch.no_grad()
    def score_prompts(self, logits: Tensor, sequences: list[Sequence]) -> None:
        finite = self._check(logits)
        given = np.zeros((len(logits), 1), np.float32)
        given[: len(sequences), 0] = tokens_to_score(sequences)
        tokens = _upload(given, logits)
        ids = self._stage(operations.token_ids, tokens, logits.shape[1])
        counts = {row: sequence.prompt_logprobs or 0 for row, sequence in enumerate(sequences)}
        results, scores = self._read_with_scores(logits, finite, tokens, ids, counts)
        _check_finite(results, list(counts))
        for row, sequence in enumerate(sequences):
            sequence.prompt_scores.append(scores[row])

    @torch.no_grad()
    def process(self, logits: Tensor, sequences: list[Sequence | None]) -> Tensor:
        active = by_row(sequences)
        finite = self._check(logits)
        processed = self._stage(self._process(logits, active).to, logits.dtype)
        _check_finite(self._read(finite), list(active))
        return processed

    def _check(self, logits: Tensor) -> Tensor:
        """End the graph that made the logits, and return which of their rows are finite."""
        self._boundary()
        return self._stage(operations.is_finite, logits)

    def _process(self, logits: Tensor, sequences: dict[int, Sequence]) -> Tensor:
        rows, vocabulary = logits.shape
        for table in self._tables.adjustments(sequences, rows, vocabulary):
            logits = self._stage(operations.adjust, logits, _upload(table, logits))
        allowed = self._tables.allowed(sequences, rows, vocabulary)
        return logits if allowed is None else self._rule_out(logits, allowed)

    def _rule_out(self, logits: Tensor, allowed: NDArray[np.uint8]) -> Tensor:
        return self._stage(operations.rule_out, logits, _upload(allowed, logits), _upload(BIT_VALUES, logits))

    def _draw(self, logits: Tensor, row_args: list[SamplingArgs]) -> Tensor:
        likeliest = self._stage(operations.likeliest, logits)
        if not any(args.temperature for args in row_args):
            return likeliest
        rows, vocabulary = logits.shape
        table = _upload(args_table(row_args, rows, vocabulary), logits)
        candidates = max(_candidates(args, vocabulary) for args in row_args)
        return self._stage(operations.draw, self._stage(operations.scale, logits, table), table, likeliest, candidates)

    def _read_with_scores(
        self, logits: Tensor, finite: Tensor, tokens: Tensor, ids: Tensor, counts: dict[int, int]
    ) -> tuple[Table, dict[int, Score]]:
        """Read the results, and the score of each row that `counts` gives a number of alternatives."""
        if not counts:
            return self._read(finite, tokens), {}
        vocabulary = logits.shape[1]
        sizes = _topk_sizes(list(counts.values()), vocabulary)
        results = self._read(finite, tokens, self._stage(operations.score, logits, ids, sizes))
        _check_finite(results, list(counts))
        return results, {row: _score(results[row, 2:], count, sizes, vocabulary) for row, count in counts.items()}

    def _read(self, *columns: Tensor) -> Table:
        return self._stage(torch.cat, columns, 1).cpu().numpy()

    def _stage(self, operation: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = operation(*arguments)
        self._boundary()
        return result


def _upload(array: NDArray[Any], like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def _check_finite(results: Table, rows: list[int]) -> None:
    if not results[rows, 0].all():
        raise not_finite()


def _candidates(args: SamplingArgs, vocabulary: int) -> int:
    """Return how many of a row's largest weights must be in order. `top_p` alone may keep any number of them."""
    has_top_k = 0 < args.top_k < vocabulary
    needs_all = args.top_k > operations.BLOCK if has_top_k else args.top_p < 1
    if needs_all:
        return vocabulary
    return min(operations.BLOCK, vocabulary) if has_top_k or args.min_p else 0


def _topk_size(count: int, vocabulary: int) -> int:
    return min(max(count, _ALTERNATIVES), vocabulary)


def _topk_sizes(counts: list[int], vocabulary: int) -> list[int]:
    return sorted({_topk_size(count, vocabulary) for count in counts if count})


def _score(columns: Table, count: int, sizes: list[int], vocabulary: int) -> Score:
    """Return one row's score, from its columns of `operations.score`."""
    alternatives = []
    if count:
        size = _topk_size(count, vocabulary)
        start = 2 + 2 * sum(sizes[: sizes.index(size)])
        ids, values = columns[start : start + 2 * size].reshape(2, size)[:, :count]
        alternatives = list(zip(ids.astype(int).tolist(), values.tolist(), strict=True))
    return Score(float(columns[0]), int(columns[1]), alternatives)
