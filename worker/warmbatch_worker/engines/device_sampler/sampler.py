"""Runs the sampler's stages on the logits' device, and reads their results back in one transfer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.device_sampler import operations
from warmbatch_worker.engines.device_sampler.results import (
    ALTERNATIVES,
    PendingTokens,
    Results,
    check_finite,
    topk_sizes,
)
from warmbatch_worker.engines.device_sampler.tables import (
    BIT_VALUES,
    WIDTHS,
    RowTables,
    all_allowed,
    args_table,
    neutral_adjustments,
)
from warmbatch_worker.engines.sampler import (
    GREEDY,
    SamplingArgs,
    by_row,
    sampling_args,
    tokens_to_score,
)
from warmbatch_worker.engines.transfers import Download, upload


class DeviceSampler:
    """A `Sampler` that waits for the device once in a call, and never changes the logits that it is given.

    A batch runs only the stages that its rows need. `boundary` ends a lazy graph after each, so a device that compiles
    needs a graph for each stage, and not for each combination of them.
    """

    widths: tuple[int, ...] = WIDTHS

    def __init__(self, boundary: Callable[[], object] = lambda: None) -> None:
        self._boundary = boundary
        self._tables = RowTables(self.widths)

    @torch.no_grad()
    def warm_up(self, logits: Tensor) -> None:
        rows, vocabulary = logits.shape
        finite = self._check(logits)
        allowed = all_allowed(rows, vocabulary)
        for each in (logits, self._rule_out(logits, allowed)):  # As they are given, and as a stage leaves them.
            for width in self.widths:
                self._stage(operations.adjust, each, upload(neutral_adjustments(rows, width, vocabulary), each))
            self._rule_out(each, allowed)
            self._stage(each.to, logits.dtype)
            self._draw(each, [SamplingArgs(temperature=1.0)])
        self._download(finite).wait()
        self._draw(logits, [SamplingArgs(temperature=1.0, top_p=0.5)])
        tokens = self._draw(logits, [SamplingArgs(temperature=1.0, top_k=1)])
        self._download(finite, tokens).wait()
        ids = self._stage(operations.token_ids, tokens, vocabulary)
        for count in (0, ALTERNATIVES):
            self._results(logits, finite, tokens, ids, {0: count}).download.wait()

    def sample(self, logits: Tensor, sequences: list[Sequence | None]) -> Tensor:
        pending = self.start_sampling(logits, sequences)
        pending.append()
        return pending.ids

    @torch.no_grad()
    def start_sampling(self, logits: Tensor, sequences: list[Sequence | None]) -> PendingTokens:
        """Do what `sample` does, up to the point at which it would wait for the device."""
        active = by_row(sequences)
        row_args = [sampling_args(sequence) if sequence else GREEDY for sequence in sequences]
        finite, tokens = self._check_and_draw(logits, active, row_args)
        ids = self._stage(operations.token_ids, tokens, logits.shape[1])
        counts = {row: count for row, sequence in active.items() if (count := sequence.params.logprobs) is not None}
        return PendingTokens(ids, active, self._results(logits, finite, tokens, ids, counts))

    @torch.no_grad()
    def draw(self, logits: Tensor, row_args: list[SamplingArgs]) -> list[int]:
        results = self._download(*self._check_and_draw(logits, {}, row_args)).wait()
        check_finite(results, list(range(len(row_args))))
        return list(results[: len(row_args), 1].astype(int).tolist())

    @torch.no_grad()
    def score_prompts(self, logits: Tensor, sequences: list[Sequence]) -> None:
        finite = self._check(logits)
        given = np.zeros((len(logits), 1), np.float32)
        given[: len(sequences), 0] = tokens_to_score(sequences)
        tokens = upload(given, logits)
        ids = self._stage(operations.token_ids, tokens, logits.shape[1])
        counts = {row: sequence.prompt_logprobs or 0 for row, sequence in enumerate(sequences)}
        _, scores = self._results(logits, finite, tokens, ids, counts).read(list(counts))
        for row, sequence in enumerate(sequences):
            sequence.prompt_scores.append(scores[row])

    @torch.no_grad()
    def process(self, logits: Tensor, sequences: list[Sequence | None]) -> Tensor:
        active = by_row(sequences)
        finite = self._check(logits)
        processed = self._stage(self._process(logits, active).to, logits.dtype)
        check_finite(self._download(finite).wait(), list(active))
        return processed

    def _check_and_draw(
        self, logits: Tensor, sequences: dict[int, Sequence], row_args: list[SamplingArgs]
    ) -> tuple[Tensor, Tensor]:
        """Return which rows are finite, and their tokens, each `[rows, 1]`."""
        return self._check(logits), self._draw(self._process(logits, sequences), row_args)

    def _check(self, logits: Tensor) -> Tensor:
        """End the graph that made the logits, and return which of their rows are finite."""
        self._boundary()
        return self._stage(operations.is_finite, logits)

    def _process(self, logits: Tensor, sequences: dict[int, Sequence]) -> Tensor:
        rows, vocabulary = logits.shape
        for table in self._tables.adjustments(sequences, rows, vocabulary):
            logits = self._stage(operations.adjust, logits, upload(table, logits))
        allowed = self._tables.allowed(sequences, rows, vocabulary)
        return logits if allowed is None else self._rule_out(logits, allowed)

    def _rule_out(self, logits: Tensor, allowed: NDArray[np.uint8]) -> Tensor:
        return self._stage(operations.rule_out, logits, upload(allowed, logits), upload(BIT_VALUES, logits))

    def _draw(self, logits: Tensor, row_args: list[SamplingArgs]) -> Tensor:
        likeliest = self._stage(operations.likeliest, logits)
        if not any(args.temperature for args in row_args):
            return likeliest
        rows, vocabulary = logits.shape
        table = upload(args_table(row_args, rows, vocabulary), logits)
        candidates = max(_candidates(args, vocabulary) for args in row_args)
        return self._stage(operations.draw, self._stage(operations.scale, logits, table), table, likeliest, candidates)

    def _results(self, logits: Tensor, finite: Tensor, tokens: Tensor, ids: Tensor, counts: dict[int, int]) -> Results:
        """Send the results to the host, with the score of each row that `counts` gives a number of alternatives."""
        vocabulary = logits.shape[1]
        columns = [finite, tokens]
        if counts:
            columns.append(self._stage(operations.score, logits, ids, topk_sizes(counts.values(), vocabulary)))
        return Results(self._download(*columns), counts, vocabulary)

    def _download(self, *columns: Tensor) -> Download:
        return Download(self._stage(torch.cat, columns, 1))

    def _stage(self, operation: Callable[..., Tensor], *arguments: Any) -> Tensor:
        result = operation(*arguments)
        self._boundary()
        return result


def _candidates(args: SamplingArgs, vocabulary: int) -> int:
    """Return how many of a row's largest weights must be in order. `top_p` alone may keep any number of them."""
    has_top_k = 0 < args.top_k < vocabulary
    needs_all = args.top_k > operations.BLOCK if has_top_k else args.top_p < 1
    if needs_all:
        return vocabulary
    return min(operations.BLOCK, vocabulary) if has_top_k or args.min_p else 0
