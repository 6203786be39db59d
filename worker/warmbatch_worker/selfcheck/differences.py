"""Measures how far each row is from the plain pass, and how far rounding alone moves that pass.

Rounding matters more in a deep model, with large logits, in FP8 and where it can flip a choice of experts. So it is
measured: the plain pass runs again with its embeddings changed in the last bit, and what that does is the noise.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.selfcheck.plain_encoder import PlainEncoder
from warmbatch_worker.selfcheck.plain_model import PlainRow, PlainShape
from warmbatch_worker.selfcheck.rows import ALTERNATIVES, ANSWER_TOKENS, CheckRow

PlainLogprobs = Callable[[PlainRow, PlainShape, float], Tensor]


@dataclass(frozen=True, kw_only=True)
class RowDifferences:
    """The lists have a value for each token that was compared, or one for a vector. A NaN counts as infinite."""

    row: CheckRow
    differences: list[float]
    noise: list[float]
    has_first_token: bool = False


@dataclass(frozen=True, kw_only=True)
class TokenChoice:
    """How the worker picks the tokens of a row that has no log-probabilities."""

    candidates: int = 1  # It picks one of this many of the likeliest.
    forced: frozenset[int] = frozenset()  # It may pick these however unlikely they are.


def token_differences(
    rows: list[CheckRow], plain: PlainLogprobs, nudge: float, choice: TokenChoice
) -> list[RowDifferences]:
    """Return the differences in log-probability, with the plain pass given the tokens that the engine chose."""
    shape = PlainShape(max(len(row.sequence.prompt) + len(row.sequence.tokens) for row in rows), ANSWER_TOKENS)
    found = []
    for row in rows:
        sequence = row.sequence
        plain_row = PlainRow(sequence.prompt, sequence.tokens, sequence.params.adapter)
        expected = plain(plain_row, shape, 0.0)
        moved = plain(plain_row, shape, nudge)
        first = len(sequence.tokens) - len(expected)
        kept = [at for at in range(len(expected)) if sequence.tokens[first + at] not in choice.forced]
        likeliest = expected.topk(ALTERNATIVES).indices
        noise = (moved - expected).gather(1, likeliest).abs().mean(1)
        differences = [_token_difference(sequence, first + at, expected[at], choice) for at in kept]
        found.append(
            RowDifferences(
                row=row,
                differences=_finite_or_infinite(torch.tensor(differences)),
                noise=_finite_or_infinite(noise[kept]),
                has_first_token=first == 0 and 0 in kept,
            )
        )
    return [each for each in found if each.differences]


def vector_differences(rows: list[CheckRow], plain: PlainEncoder, nudge: float) -> list[RowDifferences]:
    """Return each vector's distance from the plain pass's."""
    vector = cache(lambda tokens, unpooled, share: plain.vector(list(tokens), unpooled, share))
    found = []
    for row in rows:
        sequence = row.sequence
        expected, moved = (vector(tuple(sequence.prompt), sequence.params.unpooled, share) for share in (0.0, nudge))
        given = torch.frombuffer(bytearray(sequence.embedding), dtype=torch.float32)
        difference, noise = _finite_or_infinite(plain.distances(torch.stack([given, moved]), expected))
        found.append(RowDifferences(row=row, differences=[difference], noise=[noise]))
    return found


def _token_difference(sequence: Sequence, position: int, expected: Tensor, choice: TokenChoice) -> float:
    """Return the mean error of the reported log-probabilities, plus how far the token is from being a candidate."""
    token = sequence.tokens[position]
    is_scored = sequence.params.logprobs is not None
    last_candidate = expected.topk(ALTERNATIVES if is_scored else choice.candidates).values[-1]
    shortfall = (last_candidate - expected[token]).clamp(min=0)
    if not is_scored:
        return float(shortfall)
    score = sequence.scores[position]
    tokens, logprobs = zip((token, score.logprob), *score.alternatives, strict=True)
    return float(shortfall + (torch.tensor(logprobs) - expected[list(tokens)]).abs().mean())


def _finite_or_infinite(values: Tensor) -> list[float]:
    return list(values.nan_to_num(torch.inf, torch.inf).tolist())
