"""The endpoint `/v1/responses`."""

from warmbatch.formats.bodies.responses import ResponsesBody
from warmbatch.formats.openai.endpoints.base import Endpoint, FirstAnswer, Json, Origin, message_logprobs, message_text
from warmbatch.formats.row import Row
from warmbatch_worker.request import Request
from warmbatch_worker.result import Choice, Success


class ResponsesEndpoint(Endpoint):
    url = "/v1/responses"
    body = ResponsesBody

    def is_endpoint_of(self, row: Row, request: Request) -> bool:
        return row.echoed_fields is not None

    def response(self, row: Row, request: Request, result: Success, origin: Origin) -> Json:
        (choice,) = result.answers[0].choices
        row_id = origin.id_of(row)
        status = "incomplete" if choice.finish_reason == "length" else "completed"
        cached_tokens = max(0, result.prompt_tokens - result.prompt_computed)
        return {
            "id": f"resp_{row_id}",
            "object": "response",
            "created_at": origin.created,
            "model": origin.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "instructions": None,  # The request's own fields replace these two where it has them.
            "metadata": None,
            "output": _output_items(choice, row_id, status),
            "usage": {
                "input_tokens": result.prompt_tokens,
                "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
                "output_tokens": result.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
                "total_tokens": result.prompt_tokens + result.completion_tokens,
            },
        } | (row.echoed_fields or {})

    def first_answer(self, result: Success) -> FirstAnswer:
        """Derive the finish reason as a reader of the response would, since the response has none."""
        (choice,) = result.answers[0].choices
        if choice.finish_reason == "length":
            return FirstAnswer(message_text(choice), "length")
        return FirstAnswer(message_text(choice), "tool_calls" if choice.tool_calls else "stop")


def _output_items(choice: Choice, row_id: str, status: str) -> list[Json]:
    items: list[Json] = []
    if choice.reasoning is not None:
        reasoning = [{"type": "reasoning_text", "text": choice.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{row_id}", "summary": [], "content": reasoning})
    if message_text(choice) is not None:
        text = {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": message_logprobs(choice)}
        items.append(
            {"type": "message", "id": f"msg_{row_id}", "role": "assistant", "status": status, "content": [text]}
        )
    for index, call in enumerate(choice.tool_calls or []):
        items.append(
            {
                "type": "function_call",
                "id": f"fc_{row_id}-{index}",
                "call_id": f"call_{row_id}-{index}",
                "name": call.name,
                "arguments": call.arguments,
                "status": "completed",
            }
        )
    return items
