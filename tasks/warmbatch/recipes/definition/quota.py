"""Decides the size of a run's next round, and when to stop, from the rounds so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from warmbatch.recipes.state.records import RoundResult

ATTEMPTS_PER_ROW = 20  # It sets the limit on attempts, unless the recipe has its own.
_LOWEST_ATTEMPT_LIMIT = 200
# The first round has at most so many attempts, and so many in a row without a result show a recipe to be hopeless.
_TRIAL_ATTEMPTS = 1000
_MAX_ROUND_ROWS = 500_000  # `dedupe` holds the signatures of a round's rows in memory.
# The rate is taken from so many recent attempts that passed. Older ones would hide that duplicates grow commoner.
_RATE_WINDOW = 200
_ASSUMED_FAN_OUT = 100  # It stands in until a round has shown how many rows `explode` and `custom` make of one.
_SURPLUS_SHARE = 0.02  # This share of the rows may be made and then dropped, to save a round.


@dataclass(frozen=True, kw_only=True)
class Quota:
    rows: int | None  # Without it, the run goes through the source once.
    source_rows: int
    attempt_limit: int | None
    token_limit: int | None
    rows_per_attempt: int  # The most rows that an attempt can give.
    peak_rows_per_attempt: int  # The most that it has at any step.
    is_bounded: bool  # If it is False, some step can make more rows than those two say.

    def is_met(self, past: Sequence[RoundResult]) -> bool:
        if self.rows is None:
            return total_attempts(past) >= self.source_rows
        return total_accepted(past) >= self.rows

    def limit_reached(self, past: Sequence[RoundResult]) -> str | None:
        """Return why the run must stop, or None if it may go on."""
        if total_attempts(past) >= self._max_attempts:
            return f"It reached its limit of {self._max_attempts:,} attempts (`limits.attempts`)"
        if self._affordable_attempts(past) < 1:
            return f"It reached its limit of {self.token_limit:,} tokens (`limits.tokens`)"
        since_last_row = _attempts_since_last_row(past)
        if self.rows and not self.attempt_limit and since_last_row >= _TRIAL_ATTEMPTS:
            return f"Its last {since_last_row:,} attempts gave no row (`limits.attempts` would let it go on)"
        return None

    def next_size(self, past: Sequence[RoundResult]) -> int:
        """Return the number of attempts for the next round."""
        done = total_attempts(past)
        peak_rows = max(self.peak_rows_per_attempt, sum(result.passed for result in past) / max(1, done))
        size = min(self._wanted_attempts(past), self._max_attempts - done, _MAX_ROUND_ROWS / peak_rows)
        if self.token_limit:  # The cost of an attempt is an estimate too, so the limit is neared in steps.
            size = min(size, 4 * done, 0.8 * self._affordable_attempts(past))
        return max(1, math.ceil(size))

    @property
    def _max_attempts(self) -> int:
        if self.attempt_limit:
            return self.attempt_limit
        if self.rows:
            return max(_LOWEST_ATTEMPT_LIMIT, ATTEMPTS_PER_ROW * self.rows)
        return self.source_rows

    def _affordable_attempts(self, past: Sequence[RoundResult]) -> float:
        spent = sum(result.tokens for result in past)
        if not self.token_limit or not spent:
            return math.inf
        return (self.token_limit - spent) * total_attempts(past) / spent

    def _wanted_attempts(self, past: Sequence[RoundResult]) -> float:
        if self.rows is None:
            left = self.source_rows - total_attempts(past)
            return left if past or self.is_bounded else min(left, _TRIAL_ATTEMPTS)
        missing = self.rows - total_accepted(past)
        needed_at_best = missing / self.rows_per_attempt / (1 if self.is_bounded else _ASSUMED_FAN_OUT)
        if not past:
            return min(needed_at_best, _TRIAL_ATTEMPTS)

        recent = _recent_rounds(past)
        attempts = total_attempts(recent)
        passed = sum(result.passed for result in recent)
        passed_attempts = sum(result.passed_attempts for result in recent)
        growth_limit = total_attempts(past) * max(3, passed_attempts)
        if not passed:
            return growth_limit
        if self.is_bounded and passed == attempts * self.rows_per_attempt:
            return min(growth_limit, needed_at_best)

        # This is how far chance may have moved the rate so far, and may move it in this round. A large round aims low
        # by that much, and the last one high.
        margin = 3 / math.sqrt(passed_attempts) + 2 / math.sqrt(max(1, missing * passed_attempts / passed))
        aim = min(missing * (1 + margin), missing / (1 + margin) + max(3, _SURPLUS_SHARE * self.rows))
        wanted = max(needed_at_best, aim * attempts / passed)
        if not past[-1].passed:
            wanted = max(wanted, 2 * past[-1].attempts)
        return min(growth_limit, wanted)


def total_attempts(rounds: Sequence[RoundResult]) -> int:
    return sum(result.attempts for result in rounds)


def total_accepted(rounds: Sequence[RoundResult]) -> int:
    return sum(result.accepted for result in rounds)


def _attempts_since_last_row(past: Sequence[RoundResult]) -> int:
    attempts = 0
    for result in reversed(past):
        if result.passed:
            break
        attempts += result.attempts
    return attempts


def _recent_rounds(past: Sequence[RoundResult]) -> list[RoundResult]:
    recent = []
    passed_attempts = 0
    for result in reversed(past):
        recent.append(result)
        passed_attempts += result.passed_attempts
        if passed_attempts >= _RATE_WINDOW:
            break
    return recent
