"""What the worker and the controller have in common as programs: they wait at the start, and end promptly."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from redis import RedisError

from warmbatch.errors import Unreachable, store_errors_refused
from warmbatch.fleet.events import Outage
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.state_cache import StateCache, find_or_create_fleet_id
from warmbatch.fleet.timings import Timings
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.scratch import remove_scratch

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class ProcessSettings:
    store: str
    broker: Broker
    host: str
    port: int | None
    lease_seconds: float
    timings: Timings = field(default_factory=Timings.from_environment)


def connect(settings: ProcessSettings) -> tuple[Store, StateCache]:
    """Wait for the store and for Redis, either of which may start later. Refuse what waiting would not mend."""
    store = unchecked_store_at(settings.store)
    outage = Outage("Storage")
    with store_errors_refused():
        while True:
            try:
                store.prepare()
                fleet = find_or_create_fleet_id(store)
                break
            except Unreachable as error:
                outage.note(str(error))
    outage.end()
    cache = StateCache(settings.broker, fleet, settings.timings.submit_lease_seconds)
    outage = Outage("Redis")
    while True:
        try:
            cache.now()
            outage.end()
            return store, cache
        except RedisError as error:
            if isinstance(explained := settings.broker.explain(error), Refused):
                raise explained from None
            outage.note(str(explained))
            time.sleep(1)


def on_signal_from_a_thread(handle: Callable[[], object]) -> None:
    """Call `handle` on another thread when a stop signal comes.

    Python's own handlers wait for the main thread, which may be in the middle of a long step.
    """
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def watch() -> None:
        while reader.recv(1)[0] not in STOP_SIGNALS:
            pass
        handle()

    threading.Thread(target=watch, name="signals", daemon=True).start()


def within(seconds: float, *actions: Callable[[], object]) -> None:
    """Run the actions side by side, and stop waiting for those that take too long."""
    threads = [threading.Thread(target=action, daemon=True) for action in actions]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


def exit_now(status: int) -> NoReturn:
    """End the process without waiting for its threads, which may be retrying through an outage."""
    remove_scratch()
    logging.shutdown()
    os._exit(status)
