"""What the processors of the encoder engine share."""

from abc import ABC, abstractmethod

from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, RequestResult, Success
from warmbatch_worker.text.encoder.inputs import EncoderInputs


class EncoderProcessor(ABC):
    has_reasoning = False
    dimensions: int | None = None

    def __init__(self, inputs: EncoderInputs, layout: EmbeddingLayout) -> None:
        self._inputs = inputs
        self._layout = layout

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        if reason := self._layout.why_not(request.task):
            raise BadRequest(f"This model {reason}.", "url", "unsupported_value")
        return self._sequences(request)

    def fits(self, request: Request, today: float) -> bool:
        try:
            self.to_sequences(request, today)
        except BadRequest as error:
            return error.code != "context_length_exceeded"
        return True

    def to_result(self, request: Request, sequences: list[Sequence]) -> RequestResult:
        return Success(
            answers=[self._answer(request, sequence) for sequence in sequences],
            prompt_tokens=sum(len(sequence.prompt) for sequence in sequences),
            completion_tokens=0,
            prompt_computed=sum(sequence.prompt_computed for sequence in sequences),
            first_token_seconds=0.0,
            truncated=any(sequence.is_truncated for sequence in sequences),
        )

    @abstractmethod
    def _sequences(self, request: Request) -> list[Sequence]: ...

    @abstractmethod
    def _answer(self, request: Request, sequence: Sequence) -> Answer: ...
