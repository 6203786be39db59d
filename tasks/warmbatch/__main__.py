"""The `warmbatch` program."""

import signal


def main() -> None:
    # Until a command handles Ctrl-C itself, it should end the process without a traceback from some import.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from warmbatch.cli import app

    app.main()


if __name__ == "__main__":
    main()
