"""From a command's flags to a warm worker, for `run`, `worker` and `calibrate`."""

import importlib.util
from dataclasses import replace
from typing import NamedTuple

from warmbatch.addresses import is_remote
from warmbatch.startup_cache import StoreCache
from warmbatch.store.base import Store
from warmbatch_worker.cache import digest_of
from warmbatch_worker.errors import Refused
from warmbatch_worker.loading.source import ModelSource, find_model
from warmbatch_worker.settings import WorkerSettings
from warmbatch_worker.startup import start_worker
from warmbatch_worker.worker import Worker


class Models(NamedTuple):
    main: ModelSource
    assistant: ModelSource | None


def check_worker_extra() -> None:
    """A machine that only submits jobs has no model libraries."""
    for package in ("torch", "transformers", "numba", "greenlet"):
        if not importlib.util.find_spec(package):
            raise Refused(f'Running a model needs {package}; install warmbatch with its extra: pip install ".[worker]"')


def locate(name: str, revision: str | None, token: str | None, trust_remote_code: bool) -> ModelSource:
    if not is_remote(name):
        return find_model(name, revision, token, trust_remote_code)
    if revision:
        raise Refused(f"--revision is for models on the hub, and {name} is in a bucket; leave it out.")
    from warmbatch.staging import fetch_model

    return replace(find_model(str(fetch_model(name)), None, None, trust_remote_code), name=name)


def variant_of(settings: WorkerSettings, models: Models) -> str:
    """A digest of the settings beyond the usual ones that change answers. Empty if there are none."""
    chosen = (
        settings.decoding.given() | replace(settings.gaudi, const_serialization=True, verbose_workers=False).given()
    )
    if settings.engine == "padded":
        chosen["engine"] = settings.engine
    if settings.fp8:
        chosen["fp8"] = settings.fp8.config, settings.fp8.prompts
    if models.assistant:
        chosen["assistant"] = models.assistant.version
    return digest_of(chosen) if chosen else ""


def warm_up(models: Models, settings: WorkerSettings, store: Store) -> Worker:
    return start_worker(models.main, settings, StoreCache(store), models.assistant)
