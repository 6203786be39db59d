"""Makes requests to `warmbatch serve`, repeats them through an outage, and raises its errors as our own."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import httpx

from warmbatch.backoff import Backoff
from warmbatch.errors import UnknownJob, Unreachable
from warmbatch.fleet.options import STYLE_HEADER
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.options import current_style, option_name

_FIRST_PAUSE_SECONDS = 0.25
_TIMEOUT = httpx.Timeout(120, connect=10)
# A large job's results are sorted before their first byte is sent.
_DOWNLOAD_TIMEOUT = httpx.Timeout(120, connect=10, read=None)


class Conflict(Refused):
    """The job is in another state than the call needs."""


class ApiConnection:
    """A connection to one server, with a team's key."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            address = httpx.URL(url.strip())
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise Refused(
                f"{option_name('url')} must be an address such as https://batches.example.com, without a login."
            )
        if key and not re.fullmatch(r"[!-~]+", key.strip()):
            raise Refused("The API key has spaces or other characters that no key has; copy it again.")
        self._url = str(address).rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._client = httpx.Client(base_url=f"{self._url}/v1", headers=headers, timeout=_TIMEOUT)
        self._backoff = Backoff(_FIRST_PAUSE_SECONDS)

    def call(self, method: str, path: str, **request: Any) -> Any:
        """Return the JSON that the server answers with."""
        try:
            return self._send(method, path, stream=False, **request).json()
        except ValueError:
            raise Refused(
                f"{self._url} does not answer as `warmbatch serve` does; check {option_name('url')}."
            ) from None

    def download(self, path: str, **query: Any) -> tuple[httpx.Headers, Iterator[bytes]]:
        response = self._send("GET", path, stream=True, params=query, timeout=_DOWNLOAD_TIMEOUT)

        def blocks() -> Iterator[bytes]:
            try:
                with closing(response):
                    yield from response.iter_bytes(2**20)
            except httpx.HTTPError as error:
                raise Unreachable(f"The download from {self._url} broke off; run the same command again.") from error

        return response.headers, blocks()

    def _send(self, method: str, path: str, *, stream: bool, **request: Any) -> httpx.Response:
        for attempt in self._backoff.attempts():
            try:
                # The server takes OpenAI's retry count to mean that the first try may have got through.
                headers = {"x-stainless-retry-count": str(attempt), STYLE_HEADER: current_style()}
                built = self._client.build_request(method, path, headers=headers, **request)
                response = self._client.send(built, stream=stream)
                self._backoff.note_answer()
                if response.is_success:
                    return response
                response.read()
                error = self._error_of(response)
                is_throttled = response.status_code == 429 and "Retry-After" in response.headers
                if response.status_code not in (502, 503, 504) and not is_throttled:
                    raise error
                cause = f"it answers with status {response.status_code} ({str(error).rstrip('.')})"
            except httpx.TransportError as broken:
                cause = first_line(broken)
        fix = f"check the server and {option_name('url')}, then try again"
        raise Unreachable(f"Cannot use {self._url}: {cause}; {fix}.")

    def _error_of(self, response: httpx.Response) -> WarmbatchError:
        status = response.status_code
        if status == 401:
            return Refused(f"{self._url} needs a key that it knows; check WARMBATCH_API_KEY, or `api_key` in Python.")
        with suppress(ValueError, KeyError, TypeError):
            error = response.json()["error"]
            if status >= 500:
                return WarmbatchError(error["message"])
            if error["code"] == "not_found":
                return UnknownJob(error["message"])
            return Conflict(error["message"]) if status == 409 else Refused(error["message"])
        fix = f"check {option_name('url')}, and any proxy before it"
        return Refused(f"{self._url} answered {status} {response.reason_phrase}; {fix}.")
