"""The copies as one worker of a local job. This process hands out the rows, and they read, tokenize and store them."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from typing import NoReturn

from warmbatch.local.copies.reports import combined
from warmbatch.local.copies.shares import Shares, shards_left
from warmbatch.local.executor import WORKER_NAME, OnUpdate, ShardUpdate
from warmbatch.local.workers.worker import Assignment, WorkerReport
from warmbatch.local.workers.worker_process import WorkerDied, WorkerProcess, check_deaths
from warmbatch.models.child_process import call_in_child
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.startup.copies import count_devices, place_copies

log = logging.getLogger(__name__)


class Copies:
    """If one copy fails, the others store what has finished and stay warm. `load` then starts only that one again."""

    def __init__(self, settings: WorkerSettings, cache: Store) -> None:
        """`settings` are those of one copy. Too few devices are refused."""
        self._settings = settings
        self._cache = cache
        # The planned engine's mode is the one that every build of torch has.
        devices = call_in_child(count_devices, WorkerSettings(device=settings.device, engine="planned"))
        self._variables = place_copies(settings, devices)
        self._processes: dict[int, WorkerProcess] = {}  # By the number of the copy.
        self._deaths: Counter[int] = Counter()  # Of each copy, since its last answer.
        self._logged: set[str] = set()

    @property
    def is_warm(self) -> bool:
        return bool(self._processes) and all(process.is_alive for process in self._processes.values())

    def load(self, models: Models, later: list[Models]) -> None:
        """All load at once. The first error is raised without waiting for the others, which `close` then ends."""
        self._start_missing()
        for process in self._processes.values():
            process.send("load", models, later)
        busy = dict(self._processes)
        for copy in _with_messages(busy):
            if busy[copy].receive(iter(()), lambda _: None, self._log_once):
                del busy[copy]

    def run(self, store: Store, assignment: Assignment, on_update: OnUpdate) -> WorkerReport:
        """Each copy may spend an equal part of the tokens. So some may be left when one is out of them."""
        shares = Shares(shards_left(store, assignment), len(self._processes), self._settings.max_num_seqs)
        shards = {copy: shares.of(copy) for copy in self._processes}
        each = replace(assignment, tokens=assignment.tokens / len(self._processes))
        for copy, process in self._processes.items():
            process.send("run", str(store), each, f"{WORKER_NAME}-{copy}")

        def on_update_by(copy: int, update: ShardUpdate) -> None:
            if update.stored.succeeded:
                self._deaths[copy] = 0
            on_update(update)

        errors: dict[int, Exception] = {}
        busy = dict(self._processes)
        for copy in _with_messages(busy):
            try:
                has_ended = busy[copy].receive(shards[copy], partial(on_update_by, copy), self._log_once)
            except (WarmbatchError, OSError) as error:
                has_ended = True
                errors[copy] = error
                self.stop()
            if has_ended:
                del busy[copy]
        if errors:
            self._raise_worst(errors)
        return combined([process.returned for process in self._processes.values()])

    def stop(self) -> None:
        for process in self._processes.values():
            process.stop()

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _raise_worst(self, errors: dict[int, Exception]) -> NoReturn:
        """Raise `WorkerDied`, on which the caller starts the copies again, only if nothing worse has happened."""
        for copy, error in errors.items():
            if not isinstance(error, WorkerDied):
                raise error
            self._deaths[copy] += 1
            check_deaths(self._deaths[copy], error)  # The others' answers say nothing about this copy's card.
        raise next(iter(errors.values()))

    def _start_missing(self) -> None:
        started = []
        for copy, variables in enumerate(self._variables):
            if earlier := self._processes.get(copy):
                if earlier.is_alive:
                    continue
                earlier.close()
            self._processes[copy] = WorkerProcess(_title(copy, variables), variables)
            started.append(self._processes[copy])
        for process in started:  # Only now, since a long message waits until the process has done its imports.
            process.send(self._settings, str(self._cache), False)

    def _log_once(self, level: int, text: str) -> None:
        """The copies mostly say the same."""
        if text not in self._logged:
            self._logged.add(text)
            log.log(level, text)


def _title(copy: int, variables: dict[str, str]) -> str:
    cards = " ".join(f"{name}={value}" for name, value in variables.items())
    return f"The process of copy {copy} ({cards})" if cards else f"The process of copy {copy}"


def _with_messages(busy: dict[int, WorkerProcess]) -> Iterator[int]:
    """Yield a copy's number whenever it has sent something, until the caller has removed them all."""
    while busy:
        by_descriptor = {process.fileno(): copy for copy, process in busy.items()}
        ready = wait(list(by_descriptor))
        yield from (copy for descriptor, copy in by_descriptor.items() if descriptor in ready)
