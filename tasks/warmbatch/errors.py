"""The errors of jobs and the fleet, beside those in `warmbatch_worker.errors`."""

import importlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from types import ModuleType

from warmbatch_worker.errors import Refused, WarmbatchError, install_extra
from warmbatch_worker.options import option_name


class UnknownJob(Refused):
    """The store has no such job, or no longer."""


class BadInput(Refused):
    """A whole input is wrong, in a way for which the Batch API has a code."""

    def __init__(self, message: str, code: str, line: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.line = line


class NoRowsLeft(Refused):
    """The input ends before the offset."""

    def __init__(self, name: str, offset: int) -> None:
        super().__init__(f"The input {name} has no rows after the first {offset:,}; lower {option_name('offset')}.")


class WaitTimeout(WarmbatchError):
    """The job is still going."""


class Reject(Exception):
    """A recipe's own step raises it, with the reason, to keep a row out of the dataset."""


class BrokerError(WarmbatchError):
    """Redis did not answer, or said no. It holds nothing that cannot be rebuilt."""


def safe_message(error: BaseException) -> str:
    """Describe an error for a log or a record. A library's message may quote a prompt, so give its kind and place."""
    if isinstance(error, WarmbatchError):
        return str(error)
    if isinstance(error, MemoryError):
        return "It needed more memory than it may have; split it, or allow more."
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = ", from ".join(f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {places}."


class StoreError(WarmbatchError):
    """Storage could not be read or written. What it already holds is safe."""


class Unreachable(StoreError):
    """Storage did not answer, which may pass."""


class CorruptRecord(StoreError):
    """A record that must be there is missing or unreadable, which will not pass."""


@contextmanager
def store_errors_refused() -> Iterator[None]:
    """Turn a storage error into a refusal. This is for before any work is done, when no job is left unfinished."""
    try:
        yield
    except StoreError as error:
        raise Refused(str(error)) from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a library that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Refused(f"{purpose} needs {module}; {install_extra(extra)}") from None
