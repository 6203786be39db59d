"""The program of a pool's process. It makes the calls that its parent sends, one at a time."""

import logging
import os
import resource
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from warmbatch.errors import safe_message
from warmbatch_worker.errors import WarmbatchError


class _LogForwarder(logging.Handler):
    def __init__(self, send: Callable[[str, object], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        extra = {name: getattr(record, name) for name in ("event", "fields") if hasattr(record, name)}
        self._send("log", (record.levelno, record.getMessage(), extra))


def _serve_parent(connection: Connection) -> None:
    sending = threading.Lock()

    def send(kind: str, value: object) -> None:
        with sending:
            connection.send((kind, value))

    logger = logging.getLogger("warmbatch")
    logger.handlers = [_LogForwarder(send)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    while True:
        function = connection.recv()
        try:
            send("returned", function())
        except Exception as error:
            sent = error if isinstance(error, WarmbatchError) else WarmbatchError(safe_message(error))
            send("raised", (type(sent), sent.args, sent.__dict__))


def _limit_memory(limit: int) -> None:
    """Past the limit, an allocation fails. If the machine runs out first, Linux ends this process, not its parent."""
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _exit_with_parent(folder: str) -> None:
    """`folder` is the temporary one that the parent made for this process."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(sys.argv[3],), daemon=True).start()
    _limit_memory(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError):
        _serve_parent(Connection(int(sys.argv[1])))
