"""What became of a request, in no file format."""

import operator
from typing import Literal

from msgspec.structs import astuple

from warmbatch_worker.errors import BadRequest
from warmbatch_worker.record import Record

FinishReason = Literal["stop", "length", "tool_calls"]


class Token(Record, frozen=True):
    id: int
    text: str
    logprob: float | None  # None for a prompt's first token, which nothing predicts.
    rank: int = 0  # 1 is the likeliest token.
    partial_bytes: list[int] | None = None  # Set when the token is not whole characters.


class Position(Record, frozen=True):
    token: Token
    alternatives: list[Token]
    offset: int  # Where the token starts in the text, in characters.


class ToolCall(Record, frozen=True):
    name: str
    arguments: str  # JSON.


class Choice(Record, frozen=True):
    text: str
    finish_reason: FinishReason
    token_count: int
    stop_reason: str | int | None = None  # The request's own stop string or token that ended it.
    token_ids: list[int] | None = None
    logprobs: list[Position] | None = None
    reasoning: str | None = None
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] | None = None


class TextChunk(Record, frozen=True):
    text: str
    prompt_tokens: int


class Answer(Record, frozen=True):
    """The choices for one prompt, and as much about the prompt as was asked for."""

    choices: list[Choice]
    prompt_text: str | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Position] | None = None
    embedding: bytes | None = None  # Little-endian float32.
    log_likelihood: float | None = None  # The continuation's, if the row gave one.
    is_greedy: bool = False  # Whether each token of the continuation was the likeliest.
    score: float | None = None  # A cross-encoder's, for a query and a document.
    probabilities: dict[str, float] | None = None  # A classifier's by label, or those of a row's choices.
    chunk: TextChunk | None = None  # If a text was split, each chunk has an answer.

    @property
    def label(self) -> str | None:
        """The likeliest label."""
        return max(self.probabilities, key=self.probabilities.__getitem__) if self.probabilities else None


class Success(Record, frozen=True, tag="success"):
    answers: list[Answer]
    prompt_tokens: int
    completion_tokens: int
    prompt_computed: int  # Prompt tokens that went through the model for this request.
    first_token_seconds: float  # Counted from when the request entered the batch.
    truncated: bool = False  # A cell or an encoder's text was cut to fit.
    drafted: int = 0  # Tokens that speculative decoding drafted.
    accepted: int = 0  # Drafted tokens that were accepted.

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for answer in self.answers for choice in answer.choices)

    @property
    def cut_off_at(self) -> int | None:
        """The token limit that cut a choice short, if one did. A limit of 0 asks for no answer, so cuts none."""
        cut = (choice for answer in self.answers for choice in answer.choices if choice.finish_reason == "length")
        return min((choice.token_count for choice in cut if choice.token_count), default=None)


class Failure(Record, frozen=True, tag="failure"):
    code: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: BadRequest) -> "Failure":
        return cls(error.code, str(error), error.param)


RequestResult = Success | Failure


class RunningRows(Record, frozen=True):
    """The work on the requests that have begun and have no result yet."""

    rows: int = 0
    prompt_computed: int = 0
    completion_tokens: int = 0
    tokens_to_limit: int = 0  # How many more their answers may have.

    def __add__(self, other: "RunningRows") -> "RunningRows":
        return RunningRows(*map(operator.add, astuple(self), astuple(other)))
