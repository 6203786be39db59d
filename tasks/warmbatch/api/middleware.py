"""Checks every request's key, its team's rate and the size of its JSON, before any route or parser sees it."""

import re
import secrets
from typing import get_args

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmbatch.api.auth import ApiKeys
from warmbatch.api.errors import ApiError, reply_to
from warmbatch.api.limits import RateLimiter
from warmbatch.fleet.options import STYLE_HEADER, SubmitOptions
from warmbatch.validation.json_text import parse_json
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.options import Spelling, Style, spelling, spelling_of

MAX_JSON_BYTES = 4 * 2**20

_FORMS = re.compile(r"/v1/(files|uploads/[^/]+/parts)")  # These routes read their own bodies, as streams.
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
}


class AuthMiddleware:
    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys
        self._rate_limiter = RateLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                MutableHeaders(scope=message).update(_HEADERS | {"x-request-id": f"req_{secrets.token_hex(8)}"})
            await send(message)

        try:
            request = Request(scope, receive)
            with spelling(_spelling_for(request)):
                await self._app(scope, await self._check(request), send_with_headers)
        except Exception as error:
            reply = reply_to(error)
            if not has_begun:  # Else the connection closes short of its length, which clients notice.
                await reply(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Receive:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        request.state.team = self._keys.team_of(key.strip() if scheme.lower() == "bearer" else "")
        path = request.scope["path"]
        if not path.startswith("/v1/"):
            return request.receive
        if request.state.team is None:
            raise ApiError(
                401, "The key is missing or wrong; send `Authorization: Bearer KEY`.", code="invalid_api_key"
            )
        self._rate_limiter.admit(request.state.team)
        return request.receive if _FORMS.fullmatch(path) else await _checked_json(request)


def _spelling_for(request: Request) -> Spelling:
    """Return how errors name options: as JSON keys, unless our client says that its user wrote flags or keywords."""
    named = request.headers.get(STYLE_HEADER)
    return spelling_of(next((style for style in get_args(Style) if style == named), "key"), SubmitOptions)


async def _checked_json(request: Request) -> Receive:
    """Read and check the body, and return a way to read it again. Python's parser would accept NaN and any depth."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_JSON_BYTES:
            raise ApiError(413, f"The body may have {MAX_JSON_BYTES:,} bytes; shorten it.", code="too_large")
    try:
        if body:
            parse_json(body.decode(errors="surrogateescape"), subject="The body")
    except BadRequest as error:
        raise ApiError(400, str(error), code="invalid_json") from None
    MutableHeaders(scope=request.scope)["Content-Type"] = "application/json"  # curl's -d says otherwise.
    waiting = [{"type": "http.request", "body": bytes(body), "more_body": False}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await request.receive()

    return replay
