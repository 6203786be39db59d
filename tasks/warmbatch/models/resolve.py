"""Finds a model by its name, and starts a warm worker for it."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import MODEL, CheckpointKind, Models, ModelSource, adapter_config, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused, WarmbatchError, require
from warmbatch_worker.options import option_name, option_set_to
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.scratch import remove_scratch
from warmbatch_worker.startup.sequence import start_worker
from warmbatch_worker.worker import Worker

log = logging.getLogger(__name__)


def check_worker_extra() -> None:
    """Refuse to go on without the model libraries, which a machine that only submits jobs does not have."""
    for package in ("torch", "transformers", "numba", "greenlet"):
        require(package, "Running a model", "worker")


def locate(
    name: str,
    revision: str | None,
    token: str | None,
    trust_remote_code: bool,
    kinds: tuple[CheckpointKind, ...] = (MODEL,),
) -> ModelSource:
    if not is_remote(name):
        return find_model(name, revision, token, trust_remote_code, kinds)
    if revision:
        raise Refused(f"{option_name('revision')} is for models on the Hub, and {name} is in a bucket; leave it out.")
    from warmbatch.models.staging import fetch_model

    return replace(find_model(str(fetch_model(name)), None, None, trust_remote_code, kinds), name=name)


def base_of(adapter: ModelSource, token: str | None) -> ModelSource:
    """Find the base model that an adapter names. There is no fallback, or an outage could change the answers."""
    described = adapter_config(adapter)
    remedy = f"give it with {option_set_to('model', 'BASE')} {option_set_to('adapter', adapter.name)}"
    name = described.get("base_model_name_or_path")
    revision = described.get("revision")
    if not name or not isinstance(name, str):
        raise Refused(f"The adapter {adapter.name} does not name its base model; {remedy}.")
    try:
        return locate(name, revision and str(revision), token, adapter.trust_remote_code)
    except Refused as error:
        raise Refused(f"{error} It is the base that the adapter names; if it is elsewhere, {remedy}.") from error


def exit_on_lost_rank(error: WarmbatchError) -> NoReturn:
    """End the process, from any thread. The engine's thread may be waiting for the lost rank for ever."""
    log.error(f"Error: {error}")
    remove_scratch()
    os._exit(2 if isinstance(error, Refused) else 1)


def warm_up(
    models: Models,
    settings: WorkerSettings,
    store: Store,
    on_lost: OnLost = exit_on_lost_rank,
    on_phase: Callable[[str], None] = lambda _: None,
    always_check: bool = False,
) -> Worker:
    """Start a worker. With `always_check` it must pass the self-check on a CPU too."""
    return start_worker(models, settings, StoreCache(store), on_lost, on_phase, always_check)
