"""The program of a `WorkerProcess`. It holds an `InProcessWorker`, and makes the calls that its parent sends."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.local.workers.worker import InProcessWorker
from warmbatch.local.workers.worker_process import STOP_SIGNAL, WorkerDied
from warmbatch.storage.addresses import store_at
from warmbatch_worker.errors import Refused, UnsuitableEngine, WarmbatchError, WrongAnswers, first_line
from warmbatch_worker.options import as_flag, as_keyword, spelling
from warmbatch_worker.scratch import remove_scratch


class _LogForwarder(logging.Handler):
    def __init__(self, send: Callable[..., None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", record.levelno, record.getMessage())


def _serve_parent(connection: Connection) -> None:
    sending = threading.Lock()

    def send(*message: object) -> None:
        with sending, suppress(ConnectionError):  # Without a parent, this process is about to end.
            connection.send(message)

    def fail(kind: type[Exception], message: str) -> NoReturn:
        send("raised", kind(message))  # Not the error itself, since some kinds cannot be unpickled.
        _exit(1)

    def on_rank_lost(error: WarmbatchError) -> NoReturn:
        fail(Refused if isinstance(error, Refused) else WorkerDied, str(error))

    def ask_for_shards() -> Iterator[int | ShardPart]:
        """It runs on another thread, while this one is in a call and so reads nothing."""
        while True:
            send("has room")
            (shard,) = connection.recv()
            if shard is None:
                return
            yield shard

    for logger in map(logging.getLogger, ("warmbatch", "warmbatch_worker")):
        logger.handlers = [_LogForwarder(send)]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    try:
        settings, cache, always_check = connection.recv()
        worker = InProcessWorker(settings, store_at(cache), on_rank_lost, always_check=always_check)
        signal.signal(STOP_SIGNAL, lambda *_: worker.stop())
        while True:
            match connection.recv():
                case "load", models, later:
                    worker.load(models, later)
                    send("returned", None)
                case "run", store, assignment, name:
                    on_update = partial(send, "update")
                    report = worker.run_as_given(store_at(store), assignment, ask_for_shards(), on_update, name)
                    send("returned", report)
    except (UnsuitableEngine, WrongAnswers) as error:
        fail(type(error), str(error))
    except WarmbatchError as error:
        fail(Refused if isinstance(error, Refused) else WarmbatchError, str(error))
    except OSError as error:
        fail(OSError, str(error))
    except MemoryError:
        fail(WorkerDied, "The machine ran out of memory.")
    except Exception as error:
        fail(WorkerDied, f"The worker failed ({type(error).__name__}: {first_line(error)}).")


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # A buffered read would hold a lock, on which a forked process could hang.
    _exit(0)


def _exit(status: int) -> NoReturn:
    remove_scratch()
    os._exit(status)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with spelling(as_keyword if sys.argv[2] == "keyword" else as_flag):
        _serve_parent(Connection(int(sys.argv[1])))
