"""Calls a function in a process of its own, which leaves this one without torch and without a card."""

import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import ParamSpec, TypeVar

from warmbatch_worker.errors import Refused, WarmbatchError, first_line

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")


def call_in_child(function: Callable[Arguments, Value], *arguments: Arguments.args, **named: Arguments.kwargs) -> Value:
    """Return the function's value once the process has ended, and so has let go of its card.

    The arguments go through a pipe, since they may hold a token.
    """
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
    with theirs, subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]) as process, ours:
        theirs.close()
        try:
            ours.send((function, arguments, named))
            outcome: Value | WarmbatchError = ours.recv()
        except (EOFError, ConnectionError):
            raise WarmbatchError(
                f"The process that opens the device ended with status {process.wait()}; see what it printed, and "
                "check the device's driver."
            ) from None
    if isinstance(outcome, WarmbatchError):
        raise outcome
    return outcome


def _answer(connection: Connection) -> None:
    function, arguments, named = connection.recv()
    try:
        outcome = function(*arguments, **named)
    except WarmbatchError as error:  # Not the error itself, since some kinds cannot be unpickled.
        outcome = Refused(str(error)) if isinstance(error, Refused) else WarmbatchError(str(error))
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        outcome = WarmbatchError(f"Cannot open the device ({cause}); check its driver, and that it is not in use.")
    connection.send(outcome)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A Ctrl-C reaches the parent too, which reports it.
    _answer(Connection(int(sys.argv[1])))
