"""Gets the bytes that an image's address stands for, if the input may name that place."""

import base64
import os
import posixpath
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote

import xxhash

from warmbatch.concurrency import in_parallel
from warmbatch.formats.images.checks import MAX_BYTES, bad_image
from warmbatch.storage.addresses import is_on_hub, is_remote, is_within, names_folder, split_remote
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.options import option_name

_WEB = re.compile(r"https?://", re.IGNORECASE)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DRIVE = re.compile(r"[A-Za-z]:/")


class ImageSource(Protocol):
    def read(self, address: str) -> bytes:
        """Return the bytes at an address that is not inline, or raise `BadRequest`."""


def is_inline(address: str) -> bool:
    return address[:5].lower() == "data:"


def inline_bytes(address: str) -> bytes:
    header, _, encoded = address.partition(",")
    if header.endswith(";base64"):
        try:
            return base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            pass
    raise bad_image("has a `data:` address that is not valid; write it as data:image/png;base64,…")


def folder_of_table(address: str) -> str | None:
    """Return the folder whose files a table may name. A pipe has none, and nor has a table on the Hub."""
    if is_on_hub(address):
        return None
    if names_folder(address):
        return address
    if is_remote(address):
        return posixpath.dirname(address)
    path = Path(os.path.expanduser(address))  # noqa: PTH111 (never raises)
    return str(path.parent) if path.is_file() and not path.is_relative_to("/dev") else None


class AllowedImages:
    """The folders and hosts that an input's images may come from. A relative path begins at the first folder."""

    def __init__(self, *, own_folder: str | None = None, path: str | None = None, domains: Iterable[str] = ()) -> None:
        if path and not is_remote(path) and not names_folder(path):
            raise Refused(f"{option_name('allowed_local_media_path')} is {path}, which is no folder; correct it.")
        self._folders = [_resolved(os.path.expanduser(each)) for each in (own_folder, path) if each]  # noqa: PTH111
        self._domains = frozenset(domains)
        self._buckets: dict[str, Any] = {}

    @property
    def has_folder(self) -> bool:
        return bool(self._folders)

    def read(self, address: str) -> bytes:
        if _WEB.match(address):
            from warmbatch.formats.images.web import download

            return download(self._client, address, self._domains)
        place = self._place(address)
        data = self._read_object(place) if is_remote(place) else _read_file(place)
        if data is None:
            raise bad_image(f"is not at {place[-300:]}; check the path", "image_not_found")
        return data

    def digest_of_files(self, addresses: Iterable[str]) -> str:
        """Return a digest of the files and objects among the addresses, which is empty if there are none."""
        files = (address for address, _ in groupby(addresses) if not (is_inline(address) or _WEB.match(address)))
        digest = xxhash.xxh3_128()
        count = 0
        for file_digest in in_parallel(self._digest_of_file, files):
            digest.update(file_digest)
            count += 1
        return digest.hexdigest() if count else ""

    def _digest_of_file(self, address: str) -> bytes:
        try:
            return xxhash.xxh3_128_digest(self.read(address))
        except BadRequest as error:
            return error.code.encode()

    @cached_property
    def _client(self) -> Any:
        from warmbatch.formats.images.web import new_client  # httpx is slow to import.

        return new_client()

    def _place(self, address: str) -> str:
        """Return the file's real path or its object's address. It is judged before anything shows whether it exists."""
        if address.startswith("file://"):
            address = unquote(address.removeprefix("file://").removeprefix("localhost"))
        elif _SCHEME.match(address) and not is_remote(address):
            raise bad_image("has an address that begins with none of data:, file://, http://, https:// and s3://")
        else:
            address = address.replace("\\", "/")  # The table may have been made on Windows.
        if self._folders and "\0" not in address and not _DRIVE.match(address):
            place = _resolved(address if is_remote(address) else posixpath.join(self._folders[0], address))
            if any(is_within(place, folder) for folder in self._folders):
                return place
        problem = f"is at {address[:200]}, outside the folders that the input may read"
        raise bad_image(f"{problem}; use a path within them, or give --allowed-local-media-path", "image_not_allowed")

    def _read_object(self, address: str) -> bytes | None:
        from warmbatch.storage.s3.client import Bucket  # boto3 is slow to import.

        name, key = split_remote(address)
        if name not in self._buckets:
            self._buckets[name] = Bucket(name)
        if (stream := self._buckets[name].read(key.removesuffix("/"))) is None:
            return None
        with stream:
            return bytes(stream.read(MAX_BYTES + 1))


def _resolved(address: str) -> str:
    """Return the address without links and `..`, either of which could lead out of a folder."""
    if is_remote(address):
        return "s3://" + posixpath.normpath(address.removeprefix("s3://"))
    return os.path.realpath(address)


def _read_file(place: str) -> bytes | None:
    path = Path(place)
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            return None
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise bad_image(f"cannot be read ({(error.strerror or '').lower()}); check the file") from None
