"""Requests to `warmbatch serve`, repeated through an outage, with its errors as our own."""

import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from typing import Any

import httpx

from warmbatch.errors import UnknownJob
from warmbatch_worker.errors import Refused, Unreachable, WarmbatchError, first_line

OUTAGE_SECONDS = 300.0
FIRST_CONTACT_SECONDS = 3.0  # A server that has never answered is more likely a wrong address than an outage.

_TIMEOUT = httpx.Timeout(120, connect=10)
_SORTING = httpx.Timeout(120, connect=10, read=None)  # A large job's results are sorted before their first byte.


class Conflict(Refused):
    """The job is in another state than the call needs."""


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            address = httpx.URL(url.strip())
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise Refused("--url must be an address such as https://batches.example.com, without a login.")
        if key and not re.fullmatch(r"[!-~]+", key.strip()):
            raise Refused("The API key has spaces or other characters that no key has; copy it again.")
        self._url = str(address).rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._client = httpx.Client(base_url=f"{self._url}/v1", headers=headers, timeout=_TIMEOUT)
        self._patience = FIRST_CONTACT_SECONDS

    def call(self, method: str, path: str, **request: Any) -> Any:
        try:
            return self._send(method, path, False, **request).json()
        except ValueError:
            raise Refused(f"{self._url} does not answer as `warmbatch serve` does; check --url.") from None

    def download(self, path: str, **query: Any) -> tuple[httpx.Headers, Iterator[bytes]]:
        response = self._send("GET", path, True, params=query, timeout=_SORTING)

        def blocks() -> Iterator[bytes]:
            try:
                with closing(response):
                    yield from response.iter_bytes(2**20)
            except httpx.HTTPError as error:
                raise Unreachable(f"The download from {self._url} broke off; run the same command again.") from error

        return response.headers, blocks()

    def _send(self, method: str, path: str, stream: bool, **request: Any) -> httpx.Response:
        began = time.monotonic()
        for attempt in count():
            pause = min(5.0, 0.25 * 2 ** min(attempt, 5))
            try:
                # The server takes this mark of OpenAI's client to mean that the first try may have got through.
                marked = self._client.build_request(
                    method, path, headers={"x-stainless-retry-count": str(attempt)}, **request
                )
                response = self._client.send(marked, stream=stream)
                self._patience = OUTAGE_SECONDS
                if response.is_success:
                    return response
                response.read()
                error = self._error_of(response)
                if response.status_code not in (502, 503, 504):
                    raise error
                cause = str(error).partition(";")[0]
            except httpx.TransportError as broken:
                cause = first_line(broken)
            if time.monotonic() - began >= self._patience:
                break
            time.sleep(pause)
        raise Unreachable(f"Cannot use {self._url}: {cause}; check the server and --url, then try again.")

    def _error_of(self, response: httpx.Response) -> WarmbatchError:
        status = response.status_code
        if status == 401:
            return Refused(f"{self._url} needs a key that it knows; check WARMBATCH_API_KEY.")
        with suppress(ValueError, KeyError, TypeError):
            error = response.json()["error"]
            kind = UnknownJob if error["code"] == "not_found" else Conflict if status == 409 else Refused
            return kind(error["message"]) if status < 500 else WarmbatchError(error["message"])
        return Refused(f"{self._url} answered {status} {response.reason_phrase}; check --url, and any proxy before it.")
