"""Writes results as the lines of an OpenAI Batch output file."""

from array import array
from dataclasses import dataclass
from typing import Any

from msgspec import json

from warmbatch.formats.row import Row
from warmbatch_worker.request import Chat, Embedding, Request
from warmbatch_worker.result import Answer, Choice, Position, RequestResult, Success, Token

Json = dict[str, Any]

NEVER_RUN = "batch_"  # Followed by the state in which the job ended, it is the code of a row without an answer.
WORKER_FAILED = "worker_failed"


@dataclass(frozen=True)
class Origin:
    """The job that made a result."""

    job_id: str
    model: str
    created: int
    weights: str = ""


def result_line(row: Row, result: RequestResult, origin: Origin) -> bytes:
    name = f"{origin.job_id}-{row.index}"
    line: Json = {"id": f"batch_req_{name}", "custom_id": row.custom_id, "response": None, "error": None}
    if isinstance(result, Success):
        assert row.request
        if row.settings is None:
            body = _success_body(name, row.request, result, origin)
        else:
            body = _responses_body(name, result, origin) | row.settings
        line["response"] = _response(
            name, 200, body | ({"system_fingerprint": origin.weights} if origin.weights else {})
        )
    elif result.code.startswith(NEVER_RUN):
        line["error"] = {"code": result.code, "message": result.message}
    else:
        status, kind = (500, "server_error") if result.code == WORKER_FAILED else (400, "invalid_request_error")
        error = {"message": f"Line {row.line}: {result.message}", "type": kind, "param": result.param}
        line["response"] = _response(name, status, {"error": error | {"code": result.code, "line": row.line}})
    return json.encode(line) + b"\n"


def is_success(line: bytes) -> bool:
    """Without parsing it. A user's text cannot hold this, since its quotes are escaped."""
    return b'"response":{"status_code":200,' in line


def _response(name: str, status: int, body: Json) -> Json:
    return {"status_code": status, "request_id": f"req_{name}", "body": body}


def _success_body(name: str, request: Request, result: Success, origin: Origin) -> Json:
    if request.embedding:
        return _embeddings_body(request.embedding, result, origin)
    if isinstance(request.prompts[0], Chat):
        (answer,) = result.answers
        body: Json = {"id": f"chatcmpl-{name}", "object": "chat.completion", **_prompt_fields(request, answer)}
        choices = [_chat_choice(choice, f"{name}-{at}") for at, choice in enumerate(answer.choices)]
    else:
        body = {"id": f"cmpl-{name}", "object": "text_completion"}
        choices = [_text_choice(request, answer, choice) for answer in result.answers for choice in answer.choices]
    thought = result.reasoning_tokens
    return body | {
        "created": origin.created,
        "model": origin.model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": result.completion_tokens,
            "total_tokens": result.prompt_tokens + result.completion_tokens,
            **({"completion_tokens_details": {"reasoning_tokens": thought}} if thought else {}),
        },
    }


def _responses_body(name: str, result: Success, origin: Origin) -> Json:
    (choice,) = result.answers[0].choices
    output: list[Json] = []
    status = "incomplete" if choice.finish_reason == "length" else "completed"
    if choice.reasoning is not None:
        thinking = [{"type": "reasoning_text", "text": choice.reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": thinking})
    if choice.text or not choice.tool_calls:
        text = {"type": "output_text", "text": choice.text, "annotations": [], "logprobs": _chat_logprobs(choice)}
        output.append(
            {"type": "message", "id": f"msg_{name}", "role": "assistant", "status": status, "content": [text]}
        )
    for at, call in enumerate(choice.tool_calls or []):
        ids = {"id": f"fc_{name}-{at}", "call_id": f"call_{name}-{at}"}
        output.append(
            {"type": "function_call", **ids, "name": call.name, "arguments": call.arguments, "status": "completed"}
        )
    cached = max(0, result.prompt_tokens - result.prompt_computed)
    return {
        "id": f"resp_{name}",
        "object": "response",
        "created_at": origin.created,
        "model": origin.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "instructions": None,  # The row's settings replace these two where it has them.
        "metadata": None,
        "output": output,
        "usage": {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + result.completion_tokens,
        },
    }


def _embeddings_body(wishes: Embedding, result: Success, origin: Origin) -> Json:
    """The encoder writes bytes in base64."""
    packed = (answer.embedding or b"" for answer in result.answers)
    vectors = (each if wishes.as_base64 else array("f", each).tolist() for each in packed)
    return {
        "object": "list",
        "model": origin.model,
        "data": [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(vectors)],
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }


def _chat_choice(choice: Choice, name: str) -> Json:
    logprobs = None if choice.logprobs is None else {"content": _chat_logprobs(choice), "refusal": None}
    message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning is not None:  # vLLM's name, and the one that it had before.
        message |= {"reasoning": choice.reasoning, "reasoning_content": choice.reasoning}
    if choice.tool_calls:
        calls = enumerate(choice.tool_calls)
        message["content"] = choice.text or None
        message["tool_calls"] = [
            {"id": f"call_{name}-{at}", "type": "function", "function": call} for at, call in calls
        ]
    return {"message": message, "logprobs": logprobs, **_ending_fields(choice)}


def _chat_logprobs(choice: Choice) -> list[Json]:
    return [
        _chat_token(position.token) | {"top_logprobs": [_chat_token(other) for other in position.alternatives]}
        for position in choice.logprobs or []
    ]


def _chat_token(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": token.partial_bytes or list(token.text.encode())}


def _text_choice(request: Request, answer: Answer, choice: Choice) -> Json:
    echo = answer.prompt_text or ""
    logprobs = None
    if choice.logprobs is not None:
        echoed = [] if answer.prompt_text is None else answer.prompt_logprobs or []
        positions = echoed + choice.logprobs
        logprobs = {
            "tokens": [_spelling(position.token) for position in positions],
            # Nothing predicts a prompt's first token, and the `openai` package's types allow no null for it.
            "token_logprobs": [position.token.logprob or 0.0 for position in positions],
            "top_logprobs": [_top_logprobs(position) for position in positions],
            "text_offset": [at.offset for at in echoed] + [len(echo) + at.offset for at in choice.logprobs],
        }
    return {
        "text": echo + choice.text,
        "logprobs": logprobs,
        **_ending_fields(choice),
        **_prompt_fields(request, answer),
    }


def _spelling(token: Token) -> str:
    """OpenAI's way to keep the parts of characters apart as keys."""
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.partial_bytes) if token.partial_bytes else token.text


def _top_logprobs(position: Position) -> Json:
    if position.token.logprob is None:
        return {}
    top: Json = {}
    for token in (*position.alternatives, position.token):
        top.setdefault(_spelling(token), token.logprob)
    return top


def _ending_fields(choice: Choice) -> Json:
    fields: Json = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
    return fields if choice.token_ids is None else fields | {"token_ids": choice.token_ids}


def _prompt_fields(request: Request, answer: Answer) -> Json:
    """vLLM's additions."""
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
