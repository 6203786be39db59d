"""How log records are shown: as plain notes for a command, and with their time, or as JSON, for a server."""

import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from warmbatch.cli.output.terminal import print_message
from warmbatch.errors import safe_message
from warmbatch.fleet.events import log_warning

LogFormat = Literal["text", "json"]


class _Handler(logging.Handler):
    def __init__(self, style: LogFormat | None) -> None:
        super().__init__()
        self._style = style

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        if self._style != "json":
            print_message(f"{time} {message}" if self._style else message)
            return
        entry = {"time": time, "level": record.levelname.lower(), "event": getattr(record, "event", "note")}
        with suppress(OSError):
            sys.stderr.write(json.dumps(entry | {"message": message} | getattr(record, "fields", {})) + "\n")
            sys.stderr.flush()


class _CeleryHandler(logging.Handler):
    """Passes on Celery's exceptions but not its words, which quote whole messages and so may hold prompts."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]):
            log_warning("celery_failed", f"Celery could not handle a message: {safe_message(error)}")


def log_as_notes() -> None:
    _route(["warmbatch", "warmbatch_worker"], _Handler(None))


def log_as_server(style: LogFormat) -> None:
    handler = _Handler(style)
    _route(["warmbatch", "warmbatch_worker"], handler)
    logging.captureWarnings(True)
    logging.getLogger().handlers = [handler]
    _route(["celery", "kombu"], _CeleryHandler(), logging.ERROR)


def _route(names: list[str], handler: logging.Handler, level: int = logging.INFO) -> None:
    for logger in map(logging.getLogger, names):
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(level)
