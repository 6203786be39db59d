"""The endpoint `/v1/chat/completions`."""

from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.openai.endpoints.base import (
    Endpoint,
    Json,
    Origin,
    completion_fields,
    finish_fields,
    message_logprobs,
    message_text,
    prompt_fields,
)
from warmbatch.formats.row import Row
from warmbatch_worker.request import Chat, Request
from warmbatch_worker.result import Choice, Success


class ChatEndpoint(Endpoint):
    url = "/v1/chat/completions"
    body = ChatBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return isinstance(request.prompts[0], Chat) and row.echoed_fields is None

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        (answer,) = result.answers
        row_id = origin.id_of(row)
        choices = [_choice(choice, f"{row_id}-{index}") for index, choice in enumerate(answer.choices)]
        return {
            "id": f"chatcmpl-{row_id}",
            "object": "chat.completion",
            **prompt_fields(request, answer),
            **completion_fields(choices, result, origin),
        }


def _choice(choice: Choice, choice_id: str) -> Json:
    logprobs = None if choice.logprobs is None else {"content": message_logprobs(choice), "refusal": None}
    message: Json = {"role": "assistant", "content": message_text(choice), "refusal": None}
    if choice.reasoning is not None:  # These are vLLM's name for it, and the name that vLLM used before.
        message |= {"reasoning": choice.reasoning, "reasoning_content": choice.reasoning}
    if choice.tool_calls:
        message["tool_calls"] = [
            {"id": f"call_{choice_id}-{index}", "type": "function", "function": call}
            for index, call in enumerate(choice.tool_calls)
        ]
    return {"message": message, "logprobs": logprobs, **finish_fields(choice)}
