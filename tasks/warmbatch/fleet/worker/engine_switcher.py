"""Chooses the engine of a worker with `--engine auto`, and restarts the worker's program to change it.

A job stays with the engine that it is pinned to, whatever has been calibrated since. So a worker that starts takes
the engine of the jobs that are open, and a warm one switches when the controller asks for that.
"""

import logging
import os
import sys
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord, StoreError
from warmbatch.fleet.events import log_event
from warmbatch.jobs import flags
from warmbatch.jobs.records import JobRecord, ModelPin, find_job
from warmbatch.jobs.runner.fingerprint import PinnedEngine
from warmbatch.jobs.runner.pinning import read_pin
from warmbatch.models.engine_selection import possible_engines, select_engine
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.fingerprint import quantize_of
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.scratch import remove_scratch

_HANDOVER_VARIABLE = "_WARMBATCH_HANDOVER"


class Handover(msgspec.Struct, frozen=True):
    """What a worker's program tells the one that replaces it."""

    name: str = ""
    model_version: str = ""
    engine: PinnedEngine | None = None
    unusable: tuple[PinnedEngine, ...] = ()  # The worker has failed to start with these.


class EngineSwitcher:
    def __init__(self) -> None:
        """Make it before the device is opened, which adds the variables of one mode to the environment."""
        self.handover = msgspec.json.decode(os.environ.pop(_HANDOVER_VARIABLE, "{}"), type=Handover)
        self._environment = dict(os.environ)
        self._model_version = ""
        self.engines: tuple[PinnedEngine, ...] = ()  # All that the worker could run.
        self.followed: PinnedEngine | None = None  # The one that it took for a job's sake.

    def select(self, store: Store, model: str, models: Models, settings: WorkerSettings) -> WorkerSettings:
        """Return the settings to start with. `model` is the name that jobs ask for."""
        possible = possible_engines(models, settings)
        self.engines = tuple(engine for engine in possible if engine not in self.handover.unusable)
        self._model_version = models.main.version
        if self.handover.engine in self.engines:
            self.followed = self.handover.engine
        elif self.engines:
            pins = (pin for _, pin in _pinned_jobs(store, model) if _could_match(pin, models, settings))
            self.followed = next((engine for pin in pins for engine in self.engines if engine.matches(pin)), None)
        if self.followed:
            message = f"Using the {self.followed.engine} engine, to which an open job is pinned."
            log_event("engine_selected", message)
            return possible[self.followed]
        selection = select_engine(models, settings, store)
        if selection.note:
            log_event("engine_selected", selection.note)
        return selection.settings

    def switch_to(self, name: str, engine: PinnedEngine) -> Handover:
        return Handover(name, self._model_version, engine, self.handover.unusable)

    def give_up_followed(self, name: str) -> Handover:
        """Return the handover of a worker that cannot start with a job's engine, and should serve the other jobs."""
        assert self.followed
        return Handover(name, unusable=(*self.handover.unusable, self.followed))

    def restart(self, handover: Handover) -> NoReturn:
        """Run the program again in this process, so that it needs no supervisor and a pod does not count a crash."""
        remove_scratch()
        logging.shutdown()
        for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 (they are numbers, not paths)
            if descriptor > 2:  # A driver may have opened the card without asking for it to be closed.
                with suppress(OSError):
                    os.set_inheritable(descriptor, False)
        environment = self._environment | {_HANDOVER_VARIABLE: msgspec.json.encode(handover).decode()}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _pinned_jobs(store: Store, model: str) -> list[tuple[JobRecord, ModelPin]]:
    """Return the model's pinned jobs that may run, in the order of their ranks."""
    open_ids = [job_id for job_id, own in flags.of_all_jobs(store).items() if flags.may_run(own)]
    found = filter(None, in_parallel(partial(_pinned_job, store, model), open_ids))
    return sorted(found, key=lambda each: each[0].rank)


def _pinned_job(store: Store, model: str, job_id: str) -> tuple[JobRecord, ModelPin] | None:
    # The controller fails such a job, or asks for its engine once it can be read.
    with suppress(CorruptRecord, Refused, StoreError):
        job = find_job(store, job_id)
        if job and job.model == model and (pin := read_pin(store, job)):
            return job, pin
    return None


def _could_match(pin: ModelPin, models: Models, settings: WorkerSettings) -> bool:
    """Compare what is known before the model is loaded, to pass over the jobs of another pool."""
    return (
        pin.began_with(models.main.version)
        and settings.dtype in ("auto", pin.dtype)
        and quantize_of(pin.variant) == settings.quantize
    )
