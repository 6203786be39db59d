"""The parent's end of a child process that holds a worker. `worker_main` is the other end."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from warmbatch.jobs.runner.isolation import MAX_ATTEMPTS_WITHOUT_SUCCESS
from warmbatch.jobs.runner.parts import ShardPart
from warmbatch.local.executor import OnUpdate
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.options import current_style, option_name

log = logging.getLogger(__name__)

STOP_SIGNAL = signal.SIGUSR1  # Not SIGTERM, which from anyone else, such as a memory watchdog, means a death.
_EXIT_SECONDS = 10.0
# A machine or a card on which every row dies should stop the run before isolation gives up a whole shard.
_MAX_DEATHS_WITHOUT_SUCCESS = MAX_ATTEMPTS_WITHOUT_SUCCESS - 5


class WorkerDied(WarmbatchError):
    """The child process has ended in a way that a row may have caused."""


def check_deaths(deaths: int, last: WorkerDied) -> None:
    """End the run if a worker has died too often since its last answer."""
    if deaths >= _MAX_DEATHS_WITHOUT_SUCCESS:
        raise WarmbatchError(
            f"{last} That was {deaths} times without an answer in between, so the machine may be at "
            f"fault. Check its memory, or lower {option_name('max_num_seqs')}; the job can be resumed."
        ) from last


class WorkerProcess:
    """It takes one call at a time. A parent with several can wait for them all with `multiprocessing`'s `wait`."""

    def __init__(self, title: str, variables: Mapping[str, str]) -> None:
        """`title` names the process in errors, and `variables` are added to its environment."""
        self._title = title
        self.returned: Any = None  # The value of the last call that has ended.
        self._connection, theirs = Pipe()
        with theirs:
            # In a session of its own, so that a Ctrl-C reaches only the parent.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "warmbatch.local.workers.worker_main",
                    str(theirs.fileno()),
                    current_style(),
                ],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **variables},
                start_new_session=True,
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, *message: object) -> None:
        with suppress(ConnectionError):  # The process has ended, and `receive` will say how.
            self._connection.send(message)

    def receive(
        self, shards: Iterator[int | ShardPart], on_update: OnUpdate, on_log: Callable[[int, str], None] = log.log
    ) -> bool:
        """Deal with the child's next message, and return whether its call has ended. Raise what the call raised."""
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            self.close()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise WorkerDied(f"{self._title} {how}.") from None
        match message:
            case "log", level, text:
                on_log(level, text)
            case "update", update:
                on_update(update)
            case ("has room",):
                self.send(next(shards, None))
            case "returned", value:
                self.returned = value
                return True
            case "raised", error:
                self.close()
                raise error
        return False

    def stop(self) -> None:
        """Make a running call store what has finished and return. It is safe in a signal handler."""
        self._process.send_signal(STOP_SIGNAL)

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()  # That ends the child, as the parent's death would.
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._connection.close()
