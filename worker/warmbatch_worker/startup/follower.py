"""The program of a rank above 0. It knows neither the store nor the queue, and ends when rank 0 does."""

import logging
import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from operator import attrgetter

from warmbatch_worker.devices.choose import open_device
from warmbatch_worker.errors import NotFinite
from warmbatch_worker.ranks.group import Ranks, failure_of


def follow(connection: Connection) -> None:
    """Repeat each call that rank 0 sends, until one fails."""
    resolved, rank, meeting_place = connection.recv()
    try:
        logging.basicConfig(format=f"Rank {rank}: %(message)s")
        logging.getLogger("warmbatch_worker").setLevel(logging.INFO)
        if not resolved.settings.gaudi.verbose_workers:
            logging.disable(logging.WARNING)  # Rank 0 says the same.
            logging.captureWarnings(True)
        device = open_device(resolved.settings, rank)
        from warmbatch_worker.ranks.mirrors import generate_along
        from warmbatch_worker.runners.choose import model_runner_for

        device.prepare_libraries(resolved)
        runner = model_runner_for(resolved, device, Ranks())
        device.meet(meeting_place)
        while True:
            name, *arguments = connection.recv()
            with suppress(NotFinite):  # Rank 0 finds it too.
                if name == "generate":
                    generate_along(attrgetter("generator")(runner), connection.recv, *arguments)
                else:
                    attrgetter(name)(runner)(*arguments)
    except Exception as error:
        with suppress(OSError):
            connection.send(failure_of(rank, error))


def _end_with_rank_0() -> None:
    os.read(sys.stdin.fileno(), 1)  # Reading through the buffer would hold its lock, on which a forked child hangs.
    os._exit(0)


if __name__ == "__main__":
    lifeline = threading.Thread(target=_end_with_rank_0)
    lifeline.start()
    follow(Connection(int(sys.argv[1])))
    lifeline.join()  # If this process ended first, the other ranks would fail too, and hide the cause.
