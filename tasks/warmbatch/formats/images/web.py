"""Downloads an image from a host that is allowed."""

import time
from collections.abc import Collection

import httpx

from warmbatch.formats.images.checks import MAX_BYTES, UNREACHABLE, bad_image, too_many_bytes
from warmbatch_worker.errors import BadRequest, first_line

_MAX_REDIRECTS = 5
_TIMEOUT_SECONDS = 10.0
_DOWNLOAD_SECONDS = 60.0
_PAUSES_SECONDS = (0.0, 0.5, 2.0)  # One before each try.


class _TryAgain(Exception):
    pass


def new_client() -> httpx.Client:
    return httpx.Client(timeout=_TIMEOUT_SECONDS, headers={"User-Agent": "warmbatch", "Accept-Encoding": "identity"})


def download(client: httpx.Client, address: str, domains: Collection[str]) -> bytes:
    for pause in _PAUSES_SECONDS:
        time.sleep(pause)
        try:
            return _follow(client, address, domains)
        except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
            raise bad_image("has an address that is not valid; correct it") from None
        except (httpx.HTTPError, _TryAgain) as error:
            cause = first_line(error)
    raise _unreachable(cause)


def _follow(client: httpx.Client, address: str, domains: Collection[str]) -> bytes:
    """Follow redirects one by one, so that each host is checked before anything is sent to it."""
    url = httpx.URL(address)
    for _ in range(1 + _MAX_REDIRECTS):
        if url.host not in domains:
            problem = f"is on {url.host[:100] or 'no host'}, which --allowed-media-domains does not name"
            raise bad_image(f"{problem}; add that host, or give the image's bytes", "image_not_allowed")
        with client.stream("GET", url) as response:
            if response.next_request is None:
                return _content(response)
            url = response.next_request.url
    raise _unreachable("it is redirected too often")


def _content(response: httpx.Response) -> bytes:
    status = f"{response.url.host} answers with status {response.status_code}"
    if response.is_server_error or response.status_code in (408, 429):
        raise _TryAgain(status)
    if not response.is_success:
        raise _unreachable(status)
    deadline = time.monotonic() + _DOWNLOAD_SECONDS
    content = bytearray()
    for block in response.iter_bytes():
        content += block
        if len(content) > MAX_BYTES:
            raise too_many_bytes()
        if time.monotonic() > deadline:
            raise _unreachable(f"it takes more than {_DOWNLOAD_SECONDS:g} s")
    return bytes(content)


def _unreachable(cause: str) -> BadRequest:
    return bad_image(f"cannot be fetched ({cause}); check its address, and retry the failed rows", UNREACHABLE)
