"""The `warmbatch` program."""

import atexit
import gc
import os
import signal


def main() -> None:
    # Until a command handles Ctrl-C itself, it should end the process without a traceback from some import.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() == 1:  # A container's first process gets no signal that it has no handler for.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: os._exit(128 + received))
    # At exit, Python would search the model libraries' millions of objects for garbage, which takes seconds.
    atexit.register(gc.freeze)
    from warmbatch.cli import app

    app.main()


if __name__ == "__main__":
    main()
