"""The endpoint `/v1/completions`."""

from warmbatch.formats.bodies.completions import CompletionBody
from warmbatch.formats.openai.endpoints.base import (
    Endpoint,
    FirstAnswer,
    Json,
    Origin,
    completion_fields,
    finish_fields,
    prompt_fields,
)
from warmbatch.formats.row import Row
from warmbatch_worker.request import Chat, Request
from warmbatch_worker.result import Answer, Choice, Position, Success, Token


class CompletionsEndpoint(Endpoint):
    url = "/v1/completions"
    body = CompletionBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return not isinstance(request.prompts[0], Chat) and request.task == "generate"

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        choices = [_choice(request, answer, choice) for answer in result.answers for choice in answer.choices]
        return {
            "id": f"cmpl-{origin.id_of(row)}",
            "object": "text_completion",
            **completion_fields(choices, result, origin),
        }

    def first_answer(self, result: Success) -> FirstAnswer:
        answer = result.answers[0]
        choice = answer.choices[0]
        return FirstAnswer(_text(answer, choice), choice.finish_reason)


def _text(answer: Answer, choice: Choice) -> str:
    """Return the choice's text, after the prompt if the request asked for an echo."""
    return (answer.prompt_text or "") + choice.text


def _choice(request: Request, answer: Answer, choice: Choice) -> Json:
    return {
        "text": _text(answer, choice),
        "logprobs": None if choice.logprobs is None else _logprobs(answer, choice.logprobs),
        **finish_fields(choice),
        **prompt_fields(request, answer),
    }


def _logprobs(answer: Answer, generated: list[Position]) -> Json:
    echoed = [] if answer.prompt_text is None else answer.prompt_logprobs or []
    echo_length = len(answer.prompt_text or "")
    positions = echoed + generated
    return {
        "tokens": [_spelling(position.token) for position in positions],
        # Nothing predicts a prompt's first token, and the `openai` package's types allow no null for it.
        "token_logprobs": [position.token.logprob or 0.0 for position in positions],
        "top_logprobs": [_top_logprobs(position) for position in positions],
        "text_offset": [each.offset for each in echoed] + [echo_length + each.offset for each in generated],
    }


def _spelling(token: Token) -> str:
    """Return the token as a key. OpenAI spells a part of a character by its bytes, to keep such parts apart."""
    if not token.partial_bytes:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.partial_bytes)


def _top_logprobs(position: Position) -> Json:
    if position.token.logprob is None:
        return {}
    top: Json = {}
    for token in (*position.alternatives, position.token):
        top.setdefault(_spelling(token), token.logprob)
    return top
