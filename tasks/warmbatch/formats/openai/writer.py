"""Writes results as the lines of an OpenAI Batch output file."""

from msgspec import json

from warmbatch.formats.openai.endpoints.base import Json, Origin
from warmbatch.formats.openai.endpoints.registry import endpoint_of_row
from warmbatch.formats.row import Row
from warmbatch_worker.result import Failure, RequestResult, Success

NEVER_RUN = "batch_"  # Followed by the state in which the job ended, it is the code of a row without an answer.
WORKER_FAILED = "worker_failed"


def result_line(row: Row, result: RequestResult, origin: Origin) -> bytes:
    return json.encode(result_record(row, result, origin)) + b"\n"


def result_record(row: Row, result: RequestResult, origin: Origin) -> Json:
    """Return what a result line holds, ready to be encoded."""
    row_id = origin.id_of(row)
    record: Json = {"id": f"batch_req_{row_id}", "custom_id": row.custom_id, "response": None, "error": None}
    if isinstance(result, Success):
        assert row.request
        body = endpoint_of_row(row).response(row, row.request, result, origin)
        if origin.weights:
            body["system_fingerprint"] = origin.weights
        record["response"] = _response(row_id, 200, body)
    elif result.code.startswith(NEVER_RUN):
        record["error"] = {"code": result.code, "message": error_message(row, result)}
    else:
        is_our_fault = result.code == WORKER_FAILED
        error = {
            "message": error_message(row, result),
            "type": "server_error" if is_our_fault else "invalid_request_error",
            "param": result.param,
            "code": result.code,
            "line": row.line,
        }
        record["response"] = _response(row_id, 500 if is_our_fault else 400, {"error": error})
    return record


def error_message(row: Row, failure: Failure) -> str:
    """Return the failure's message, with the number of its line if that line is what failed."""
    return failure.message if failure.code.startswith(NEVER_RUN) else f"Line {row.line}: {failure.message}"


def is_success(line: bytes) -> bool:
    """Return whether a result line is a success, without parsing it. A user's text has its quotes escaped."""
    return b'"response":{"status_code":200,' in line


def _response(row_id: str, status: int, body: Json) -> Json:
    return {"status_code": status, "request_id": f"req_{row_id}", "body": body}
