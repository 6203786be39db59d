"""The interface of a Batch endpoint, and the parts of a response that several endpoints share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from warmbatch.formats.bodies.base import Body
from warmbatch.formats.row import Row
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Choice, Success, Token

Json = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """The job and the model that made a result."""

    job_id: str
    model: str
    created: int
    weights: str = ""

    def id_of(self, row: Row) -> str:
        """Return the text that makes every id in this row's result line unique."""
        return f"{self.job_id}-{row.index}"


class FirstAnswer(NamedTuple):
    """What the Python client shows of a response without the caller looking into it."""

    text: str | None
    finish_reason: str
    embedding: list[float] | None = None
    score: float | None = None


class Endpoint(ABC):
    url: str
    body: type[Body]

    @abstractmethod
    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        """Return whether the row was sent to this endpoint. A stored row does not keep its url."""

    @abstractmethod
    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        """Return the body of the response."""

    def first_answer(self, result: Success) -> FirstAnswer:
        choice = result.answers[0].choices[0]
        return FirstAnswer(message_text(choice), choice.finish_reason)


def message_text(choice: Choice) -> str | None:
    """Return the text of the assistant's message, or None if the message only calls tools."""
    return None if choice.tool_calls and not choice.text else choice.text


def completion_fields(choices: list[Json], result: Success, origin: Origin) -> Json:
    """Return the fields that the responses of chat and of completions both have."""
    usage: Json = {
        "prompt_tokens": result.prompt_tokens,
        "completion_tokens": result.completion_tokens,
        "total_tokens": result.prompt_tokens + result.completion_tokens,
    }
    if reasoning_tokens := result.reasoning_tokens:
        usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return {
        "created": origin.created,
        "model": origin.model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": usage,
    }


def finish_fields(choice: Choice) -> Json:
    fields: Json = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
    return fields if choice.token_ids is None else fields | {"token_ids": choice.token_ids}


def prompt_fields(request: Request, answer: Answer) -> Json:
    """Return the fields about the prompt that vLLM adds, if the request asked for them."""
    fields: Json = {}
    if answer.prompt_token_ids is not None:
        fields["prompt_token_ids"] = answer.prompt_token_ids
    if answer.prompt_logprobs is not None and request.reporting.prompt_logprobs is not None:
        fields["prompt_logprobs"] = [None] + [
            {
                str(token.id): {"logprob": token.logprob, "rank": token.rank, "decoded_token": token.text}
                for token in (*position.alternatives, position.token)
            }
            for position in answer.prompt_logprobs[1:]
        ]
    return fields


def message_logprobs(choice: Choice) -> list[Json]:
    return [
        _token(position.token) | {"top_logprobs": [_token(other) for other in position.alternatives]}
        for position in choice.logprobs or []
    ]


def _token(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": token.partial_bytes or list(token.text.encode())}
