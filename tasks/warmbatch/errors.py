"""The errors of jobs and the fleet, beside those in `warmbatch_worker.errors`."""

import traceback
from pathlib import PurePath

from warmbatch_worker.errors import Refused, WarmbatchError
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
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = ", from ".join(f"{PurePath(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return f"{type(error).__name__} at {places}."
