"""Turns every failure into an error reply of OpenAI's shape."""

from fastapi.exceptions import RequestValidationError
from redis import RedisError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from warmbatch.errors import CorruptRecord, StoreError, UnknownJob, safe_message
from warmbatch.fleet.events import log_warning
from warmbatch.validation.problems import first_problem
from warmbatch_worker.errors import Refused

_RETRY_SECONDS = 5
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def not_found(kind: str, id: str, param: str | None = None) -> ApiError:
    return ApiError(404, f"Your team has no {kind} {id[:80]!r}; check the id and the key.", param, "not_found")


def reply_to(error: BaseException) -> JSONResponse:
    api_error = _as_api_error(error)
    kind = _TYPES.get(api_error.status, "invalid_request_error")
    body = {"error": {"message": str(api_error), "type": kind, "param": api_error.param, "code": api_error.code}}
    # The official client would repeat a 409 or a 429 at once, which cannot help.
    headers = {"Retry-After": str(_RETRY_SECONDS)} if api_error.status == 503 else {"x-should-retry": "false"}
    if api_error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return JSONResponse(body, api_error.status, headers | dict(getattr(error, "headers", None) or {}))


def _as_api_error(error: BaseException) -> ApiError:
    if outage := _outage_behind(error):
        what = "Redis" if isinstance(outage, RedisError) else "The store"
        log_warning("request_delayed", f"{what} failed a request: {safe_message(error)}")
        return ApiError(503, f"{what} is not available; try again shortly.", code="service_unavailable")
    match error:
        case ApiError():
            return error
        case UnknownJob():  # Its own message would reveal the store's address.
            return ApiError(404, "That job does not exist, or has been deleted.", code="not_found")
        case Refused():
            return ApiError(400, str(error), code="refused")
        case RequestValidationError():
            return _invalid_request(error)
        case HTTPException(status_code=404):
            served = "This server takes only batches, at /v1/files and /v1/batches, so a base URL ends in /v1"
            return ApiError(404, f"There is no such route. {served}; /openapi.json lists the routes.")
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}; /openapi.json lists the routes.")
        case ClientDisconnect():
            return ApiError(400, "The request broke off.")
    log_warning("request_failed", f"A request failed: {safe_message(error)}")
    return ApiError(500, "The request failed; the server's log says why.", code="server_error")


def _invalid_request(error: RequestValidationError) -> ApiError:
    # FastAPI begins each location with the part of the request, such as the body or the query.
    problem = first_problem([each | {"loc": each["loc"][1:]} for each in error.errors()])
    subject = f"`{problem.path}`" if problem.path else "The body"
    return ApiError(400, problem.message(subject, show_value=False), problem.path or None, "invalid_value")


def _outage_behind(error: BaseException | None) -> BaseException | None:
    while error and not isinstance(error, RedisError | StoreError):
        error = error.__cause__
    return None if isinstance(error, CorruptRecord) else error
