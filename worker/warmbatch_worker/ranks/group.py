"""Starts and controls the ranks above 0. They are rank 0's child processes, and take its orders through sockets."""

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.errors import NotFinite, WarmbatchError, first_line
from warmbatch_worker.scratch import fresh_folder

# Ends the process. It may be called on any thread, since the engine's may be waiting for the lost rank for ever.
OnLost = Callable[[WarmbatchError], NoReturn]

_OWN_VARIABLES = ("HLS_MODULE_ID", "ID")  # Gaudi's bridge has noted rank 0's card in them.
_EXPLANATION_SECONDS = 1.0


class Ranks:
    """The other ranks, as seen by a process that has none to tell."""

    def tell(self, *message: object) -> None:
        pass

    @contextmanager
    def together(self, *message: object) -> Iterator[None]:
        """Have the other ranks carry out the message while this rank does the same."""
        yield


class Followers(Ranks):
    """The ranks above 0, as rank 0 sees them. If one of them is lost, the whole worker ends."""

    def __init__(self, resolved: ResolvedConfig, on_lost: OnLost) -> None:
        folder = fresh_folder(resolved.settings.scratch_dir)
        self.meeting_place: Path = folder / "rendezvous"
        self._on_lost = on_lost
        self._ending = threading.Lock()
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        atexit.register(self._end)
        # Their scratch folders go with ours, however they end.
        theirs = replace(resolved, settings=replace(resolved.settings, scratch_dir=str(folder)))
        for rank in range(1, resolved.ranks):
            self._start(rank).send((theirs, rank, self.meeting_place))

    def tell(self, *message: object) -> None:
        for connection in self._connections:
            connection.send(message)

    @contextmanager
    def together(self, *message: object) -> Iterator[None]:
        try:
            self.tell(*message)
            yield
        except NotFinite:  # It is found after the ranks have met, so they are still in step.
            raise
        except Exception as error:
            # If another rank's end is the cause, its watcher has the better explanation.
            threading.Event().wait(_EXPLANATION_SECONDS)
            self._lose(failure_of(0, error))

    def _start(self, rank: int) -> Connection:
        ours, theirs = Pipe()
        variables = {name: value for name, value in os.environ.items() if name not in _OWN_VARIABLES}
        command = [sys.executable, "-P", "-m", "warmbatch_worker.startup.follower", str(theirs.fileno())]
        # In a session of its own, so that a Ctrl-C reaches rank 0 alone. It ends when its standard input does.
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=variables,
            start_new_session=True,
        )
        theirs.close()
        self._connections.append(ours)
        self._processes.append(process)
        threading.Thread(target=self._watch, args=(rank, ours, process), name=f"rank-{rank}", daemon=True).start()
        return ours

    def _watch(self, rank: int, connection: Connection, process: "subprocess.Popen[bytes]") -> None:
        """Wait for a rank to end. All that it ever sends is the reason."""
        try:
            error = connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            error = WarmbatchError(f"Rank {rank} {how}; check its device and the machine's memory.")
        self._lose(error)

    def _lose(self, error: WarmbatchError) -> NoReturn:
        if self._end():
            self._on_lost(error)
        while True:  # Whoever came first is ending the process.
            threading.Event().wait()

    def _end(self) -> bool:
        """Kill the ranks, and return whether this call was the first to do so."""
        if not self._ending.acquire(blocking=False):
            return False
        for process in self._processes:
            with suppress(OSError):
                process.kill()
        return True


def failure_of(rank: int, error: Exception) -> WarmbatchError:
    if isinstance(error, WarmbatchError):
        return error
    return WarmbatchError(f"Rank {rank} failed ({type(error).__name__}: {first_line(error)}).")
