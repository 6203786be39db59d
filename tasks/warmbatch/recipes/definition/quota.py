"""Decides the size of a run's next round, and when to stop, from the rounds so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warmbatch.recipes.state.records import RoundResult

ATTEMPTS_PER_ROW = 20  # The limit, unless the recipe has its own.
_FEWEST_ATTEMPTS = 200
_TRIAL = 1000  # The most attempts before anything is known, and the barren ones that show a recipe to be hopeless.
_LARGEST_ROUND = 500_000  # In rows, whose fingerprints `dedupe` holds in memory.
_EVIDENCE = 200  # Fruitful attempts from which the rate is taken. Older ones would hide that duplicates grow commoner.
_LIST_LENGTH = 100  # Assumed until a round has shown what lists and users' steps make of a row.
_WASTE = 0.02  # The share of the rows that may be spent to save a round.


@dataclass(frozen=True)
class Quota:
    rows: int | None  # Without it, the run goes through the source once.
    source_rows: int
    attempts: int | None
    tokens: int | None
    most: int  # The rows that an attempt can give,
    is_bounded: bool  # if that is known.
    width: int  # The most that it is on the way.

    def is_met(self, past: Sequence[RoundResult]) -> bool:
        if self.rows is None:
            return _attempts(past) >= self.source_rows
        return sum(each.accepted for each in past) >= self.rows

    def limit_reached(self, past: Sequence[RoundResult]) -> str | None:
        if _attempts(past) >= self._most_attempts:
            return f"It reached its limit of {self._most_attempts:,} attempts (`limits.attempts`)"
        if self._affordable(past) < 1:
            return f"It reached its limit of {self.tokens:,} tokens (`limits.tokens`)"
        barren = _attempts(past[max((at + 1 for at, each in enumerate(past) if each.passed), default=0) :])
        if self.rows and not self.attempts and barren >= _TRIAL:
            return f"Its last {barren:,} attempts gave no row (`limits.attempts` would let it go on)"
        return None

    def next_size(self, past: Sequence[RoundResult]) -> int:
        done = _attempts(past)
        size = min(self._wanted(past), self._most_attempts - done, _LARGEST_ROUND / self._width(past))
        if self.tokens:  # The cost of an attempt is an estimate too, so the limit is neared in steps.
            size = min(size, 4 * done, 0.8 * self._affordable(past))
        return max(1, math.ceil(size))

    @property
    def _most_attempts(self) -> int:
        return self.attempts or (max(_FEWEST_ATTEMPTS, ATTEMPTS_PER_ROW * self.rows) if self.rows else self.source_rows)

    def _width(self, past: Sequence[RoundResult]) -> float:
        return max(self.width, sum(each.passed for each in past) / max(1, _attempts(past)))

    def _affordable(self, past: Sequence[RoundResult]) -> float:
        spent = sum(each.tokens for each in past)
        return (self.tokens - spent) * _attempts(past) / spent if self.tokens and spent else math.inf

    def _wanted(self, past: Sequence[RoundResult]) -> float:
        if self.rows is None:
            return min(self.source_rows - _attempts(past), math.inf if past or self.is_bounded else _TRIAL)
        missing = self.rows - sum(each.accepted for each in past)
        surely = missing / self.most / (1 if self.is_bounded else _LIST_LENGTH)
        if not past:
            return min(surely, _TRIAL)
        attempts = passed = fruitful = 0
        for each in reversed(past):
            attempts, passed, fruitful = attempts + each.attempts, passed + each.passed, fruitful + each.fruitful
            if fruitful >= _EVIDENCE:
                break
        growth = _attempts(past) * max(3, fruitful)
        if not passed or (self.is_bounded and passed == attempts * self.most):
            return min(growth, surely if passed else growth)
        # What chance may have done to the rate so far, and may do in this round. A large round aims low by that much,
        # and the last one high.
        doubt = 3 / math.sqrt(fruitful) + 2 / math.sqrt(max(1, missing * fruitful / passed))
        aim = min(missing * (1 + doubt), missing / (1 + doubt) + max(3, _WASTE * self.rows))
        return min(growth, max(surely, aim * attempts / passed, 2 * past[-1].attempts * (not past[-1].passed)))


def _attempts(past: Sequence[RoundResult]) -> int:
    return sum(each.attempts for each in past)
