"""Errors whose message is meant for the user: it names the cause and the fix."""

import importlib.util

from warmbatch_worker.profile import SelfCheck


class WarmbatchError(Exception):
    """The job could not go on."""


class Refused(WarmbatchError):
    """The command, its input or its model was turned down before any work."""


class UnsuitableEngine(Refused):
    """The engine that was asked for cannot run the model."""


class WrongAnswers(Refused):
    """The worker failed its self-check."""

    def __init__(self, message: str, check: SelfCheck | None = None) -> None:
        super().__init__(message)
        self.check = check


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


def require(package: str, user: str, extra: str) -> None:
    """Refuse to go on without a package. `user` is what needs it, and `extra` is warmbatch's extra that has it."""
    if not importlib.util.find_spec(package):
        raise Refused(f"{user} needs {package}; {install_extra(extra)}")


def install_extra(extra: str) -> str:
    """Return the remedy for a missing extra. pip keeps the warmbatch that is installed, wherever it came from."""
    return f'install warmbatch\'s extra: pip install "warmbatch[{extra}]"'


def not_finite() -> NotFinite:
    return NotFinite("The model computed NaN or infinity; check its weights, or try --dtype float32.")


def damaged_measurements(error: Exception) -> Refused:
    return Refused(f"The stored FP8 measurements are damaged ({first_line(error)}); delete cache/fp8/ in the store.")


def first_line(error: BaseException) -> str:
    """Return the start of a library's error, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300].rstrip(".")
