"""Errors whose message is meant for the user: it names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class WarmbatchError(Exception):
    """The job could not go on."""


class Refused(WarmbatchError):
    """The command, its input or its model was turned down before any work."""


class StoreError(WarmbatchError):
    """Storage could not be read or written. What it already holds is safe."""


class Unreachable(StoreError):
    """Storage did not answer, which may pass."""


class CorruptRecord(StoreError):
    """A record that must be there is missing or unreadable, which will not pass."""


class OutOfMemory(WarmbatchError):
    """The batch was too much for the device. The worker is fit for another."""


class NotFinite(WarmbatchError):
    """The model computed NaN or infinity, through a fault of the device, the weights or a row."""


class BadRequest(WarmbatchError):
    """One row cannot be answered; the others are not affected."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def not_finite() -> NotFinite:
    return NotFinite("The model computed NaN or infinity; check its weights, or try --dtype float32.")


@contextmanager
def store_errors_refused() -> Iterator[None]:
    """Turn a storage error into a refusal. This is for before any work is done, when no job is left unfinished."""
    try:
        yield
    except StoreError as error:
        raise Refused(str(error)) from error


def first_line(error: BaseException) -> str:
    """Return the start of a library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
