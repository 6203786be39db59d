"""The interface of what guesses."""

from typing import Protocol

from warmbatch_worker.engines.planned.scheduler import SequenceState

Lengths = dict[SequenceState, int]
Drafts = dict[SequenceState, list[int]]


class Drafter(Protocol):
    """In a step, `acceptance_rates` comes first and `record_accepted` last; `draft` may be left out."""

    def acceptance_rates(self, max_lengths: Lengths) -> dict[SequenceState, list[float]]:
        """For up to so many tokens of each: how likely it is to be right, and all those before it too."""

    def seconds(self, lengths: Lengths) -> float:
        """That `draft` would take."""

    def draft(self, lengths: Lengths) -> Drafts: ...

    def record_accepted(self, taken: Drafts) -> None:
        """Given the tokens that each sequence took in the step."""

    def warm_up(self) -> None: ...

    def clear(self) -> None:
        """After a step that raised."""


class AcceptanceRate:
    """How often a kind of guess has lately been right."""

    _MEMORY = 100

    def __init__(self, at_first: float) -> None:
        self.value, self._weight = at_first, 4

    def record(self, was_right: bool) -> None:
        self._weight = min(self._weight + 1, self._MEMORY)
        self.value += (was_right - self.value) / self._weight
