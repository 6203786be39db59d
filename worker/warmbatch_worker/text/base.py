"""The interface of a processor."""

from typing import Protocol

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.request import Request
from warmbatch_worker.result import RequestResult


class Processor(Protocol):
    """Turns requests into an engine's sequences, and finished sequences into results."""

    @property
    def dimensions(self) -> int | None:
        """The length of the model's vectors, or None if it generates text."""

    @property
    def has_reasoning(self) -> bool:
        """Whether the model has tokens that mark its reasoning."""

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        """Return a sequence for each sample of each prompt. Raise `BadRequest` if the request cannot be run."""

    def fits(self, request: Request, today: float) -> bool:
        """Return whether the request's prompt leaves room for its answer."""

    def to_result(self, request: Request, sequences: list[Sequence]) -> RequestResult:
        """Return the request's result, given its sequences once all have finished."""
