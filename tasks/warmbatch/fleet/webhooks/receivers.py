"""The operator's file of each team's address and secret."""

import base64
import binascii
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from warmbatch.fleet.options import TeamName
from warmbatch.formats.text_files import read_text
from warmbatch.jobs.options import Options
from warmbatch.storage.addresses import file_at
from warmbatch.validation.yaml_file import ConfigError, YamlFile

_SECRET_PREFIX = "whsec_"
_MIN_KEY_BYTES = 16


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError
    return url


def _key_of(secret: str) -> bytes:
    """Read a secret as OpenAI's client does: as base64 after its prefix, and without one as text."""
    if not secret.startswith(_SECRET_PREFIX):
        return secret.encode()
    try:
        return base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
    except binascii.Error:
        raise ValueError from None


def _check_secret(secret: str) -> str:
    if len(_key_of(secret)) < _MIN_KEY_BYTES:
        raise ValueError
    return secret


class Receiver(Options):
    url: Annotated[str, AfterValidator(_check_url), Field(repr=False)]
    secret: Annotated[str, AfterValidator(_check_secret), Field(repr=False)]

    @property
    def key(self) -> bytes:
        return _key_of(self.secret)


def read_receivers(address: str) -> dict[str, Receiver]:
    """Return the receivers by team. No message quotes the file, which holds secrets."""
    file = YamlFile(address, read_text(file_at(address)), has_secrets=True)
    with file.with_lines():
        try:
            return TypeAdapter(dict[TeamName, Receiver]).validate_python(file.value or {})
        except ValidationError as error:
            raise ConfigError(
                'Write each team as `name: {url: "https://…", secret: "whsec_…"}`, with a secret of at least '
                f"{_MIN_KEY_BYTES} bytes, such as whsec_ and what `openssl rand -base64 32` prints.",
                *error.errors()[0]["loc"],
            ) from None
