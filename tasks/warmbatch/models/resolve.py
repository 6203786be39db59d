"""From a command's flags to a warm worker, for `run`, `worker` and `calibrate`."""

from collections.abc import Callable
from dataclasses import replace

from warmbatch.cli.exits import fail_at_once
from warmbatch.models.startup_cache import StoreCache
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.store.base import Store
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.config.validation import require
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import MODEL, Kind, Models, ModelSource, adapter_config, find_model
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.startup.sequence import start_worker
from warmbatch_worker.worker import Worker


def check_worker_extra() -> None:
    """A machine that only submits jobs has no model libraries."""
    for package in ("torch", "transformers", "numba", "greenlet"):
        require(package, "Running a model", "worker")


def locate(
    name: str, revision: str | None, token: str | None, trust_remote_code: bool, kinds: tuple[Kind, ...] = (MODEL,)
) -> ModelSource:
    if not is_remote(name):
        return find_model(name, revision, token, trust_remote_code, kinds)
    if revision:
        raise Refused(f"--revision is for models on the hub, and {name} is in a bucket; leave it out.")
    from warmbatch.models.staging import fetch_model

    return replace(find_model(str(fetch_model(name)), None, None, trust_remote_code, kinds), name=name)


def base_of(adapter: ModelSource, token: str | None) -> ModelSource:
    """No other model is taken in its place, since a hub that is down would then change the answers."""
    described, remedy = adapter_config(adapter), f"give it with --model BASE --adapter {adapter.name}"
    name, revision = described.get("base_model_name_or_path"), described.get("revision")
    if not name or not isinstance(name, str):
        raise Refused(f"The adapter {adapter.name} does not name its base model; {remedy}.")
    try:
        return locate(name, revision and str(revision), token, adapter.trust_remote_code)
    except Refused as error:
        raise Refused(f"{error} It is the base that the adapter names; if it is elsewhere, {remedy}.") from error


def warm_up(
    models: Models,
    settings: WorkerSettings,
    store: Store,
    on_lost: OnLost = fail_at_once,
    on_phase: Callable[[str], None] = lambda _: None,
) -> Worker:
    return start_worker(models, settings, StoreCache(store), on_lost, on_phase)
