"""What the fleet's processes log. No event holds a prompt, an answer or a credential that the user gave."""

import logging

from redis import RedisError

from warmbatch.errors import Unreachable

log = logging.getLogger(__name__)


def log_event(name: str, message: str, **fields: object) -> None:
    log.info(message, extra={"event": name, "fields": fields})


def log_warning(name: str, message: str, **fields: object) -> None:
    log.warning(message, extra={"event": name, "fields": fields})


def raise_if_outage(error: Exception) -> None:
    """Raise the outage behind an error, even behind a refusal, so that the caller tries again later."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, RedisError | Unreachable):
            raise cause
        cause = cause.__cause__


class Outage:
    """Logs an outage when it begins and when it ends, instead of at every try."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_on = False

    def note(self, message: str) -> None:
        if not self.is_on:
            log_warning(f"{self._name.lower()}_lost", f"{message} Trying again.")
        self.is_on = True

    def end(self) -> None:
        if self.is_on:
            log_event(f"{self._name.lower()}_back", f"{self._name} works again.")
        self.is_on = False
