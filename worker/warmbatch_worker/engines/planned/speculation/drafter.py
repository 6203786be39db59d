"""The interface of a drafter, which proposes the tokens that speculative decoding verifies."""

from typing import Protocol

from warmbatch_worker.engines.planned.scheduler import SequenceState

Lengths = dict[SequenceState, int]
Drafts = dict[SequenceState, list[int]]


class Drafter(Protocol):
    """In each step, `acceptance_rates` is called first and `record_accepted` last. `draft` may be left out."""

    needs_all_blocks: bool  # It catches up with a sequence late, so no block may be freed when a window passes it.

    def acceptance_rates(self, max_lengths: Lengths) -> dict[SequenceState, list[float]]:
        """Return, for each token that a sequence may draft, the chance that it and all before it are accepted."""

    def seconds(self, lengths: Lengths) -> float:
        """Estimate how long `draft` would take for these lengths."""

    def draft(self, lengths: Lengths) -> Drafts:
        """Return that many draft tokens for each sequence."""

    def record_accepted(self, accepted: Drafts) -> None:
        """Update the acceptance rates, given the tokens that each sequence gained in the step."""

    def warm_up(self) -> None: ...

    def clear(self) -> None:
        """Forget every sequence, after a step that raised."""


class AcceptanceRate:
    """A moving average of how often a kind of draft token has been accepted."""

    _MEMORY = 100

    def __init__(self, initial: float) -> None:
        self.value = initial
        self._weight = 4

    def record(self, was_accepted: bool) -> None:
        self._weight = min(self._weight + 1, self._MEMORY)
        self.value += (was_accepted - self.value) / self._weight
