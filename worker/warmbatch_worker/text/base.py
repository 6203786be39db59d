"""The interface of a processor."""

from typing import Protocol

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.request import Request
from warmbatch_worker.result import RequestResult


class Processor(Protocol):
    """Turns requests into an engine's sequences, and those back into results."""

    @property
    def dimensions(self) -> int | None: ...

    @property
    def has_reasoning(self) -> bool: ...

    def to_sequences(self, request: Request, today: float) -> list[Sequence]: ...

    def fits(self, request: Request, today: float) -> bool: ...

    def to_result(self, request: Request, sequences: list[Sequence]) -> RequestResult: ...
