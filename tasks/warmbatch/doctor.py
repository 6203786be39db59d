"""The checks that `doctor` makes. Each returns what it found, or raises an error that says what to fix."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Any, Literal

from packaging.requirements import Requirement
from redis import RedisError, ResponseError

from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.state_cache import find_fleet_id
from warmbatch.models.engine_selection import Selection, select_engine
from warmbatch.models.resolve import check_worker_extra
from warmbatch.models.worker_options import WorkerOptions
from warmbatch.storage import keys
from warmbatch.storage.addresses import store_at, unchecked_store_at
from warmbatch.storage.store.base import fetch
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.startup.copies import for_one_copy
from warmbatch_worker.startup.doctor import WorkerChecks

_SHOWN = ("warmbatch", "torch", "transformers", "habana-torch-plugin", "optimum-habana", "neural-compressor-pt")
_OLDEST_REDIS = 6
_FAULTS = (WarmbatchError, ImportError, OSError)


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "failed", "skipped"]
    message: str

    def __str__(self) -> str:
        return f"{self.state:<9}{self.check:<11}{self.message}"


def run_checks(model: str | None, options: WorkerOptions, store: str | None, broker: str | None) -> Iterator[Finding]:
    """Yield each check's finding. The store's is made early, since the store may say which engine to check."""
    settings = options.settings()
    yield _finding("libraries", check_libraries)
    if store is None:
        stored = Finding("store", "skipped", "Give --store to check it.")
    else:
        stored = _finding("store", partial(check_store, store))
    yield from _check_worker(model, options, settings, store if stored.state == "ok" else None)
    yield stored
    if broker is None:
        yield Finding("redis", "skipped", "Give --broker to check it.")
    else:
        yield _finding("redis", partial(check_redis, broker))


def _check_worker(
    model: str | None, options: WorkerOptions, settings: WorkerSettings, store: str | None
) -> Iterator[Finding]:
    """Yield the device's finding and the model's. The model is looked for first, as its engine decides Gaudi's mode."""
    models = None
    selection = Selection(settings)
    without_model = Finding("model", "skipped", "Give --model to check one.")
    if model is not None:
        try:
            check_worker_extra()
            found = options.find_models(model)
            selection = Selection(for_one_copy(found, settings))
            if store:
                selection = select_engine(found, selection.settings, unchecked_store_at(store))
            models = found
        except _FAULTS as error:
            without_model = _failure("model", error)
    worker = WorkerChecks(selection.settings, models)

    def check_device() -> str:
        check_worker_extra()
        return worker.check_device()

    device = _finding("device", check_device)
    yield device
    if model is not None and device.state != "ok":
        yield Finding("model", "skipped", "It needs the device.")
    elif models is None:
        yield without_model
    else:
        yield _finding("model", lambda: " ".join(filter(None, (worker.check_model(), selection.note))))


def _finding(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _FAULTS as error:
        return _failure(name, error)


def _failure(name: str, error: Exception) -> Finding:
    if isinstance(error, WarmbatchError):
        return Finding(name, "failed", str(error))
    return Finding(name, "failed", f"{error}; install that library again, or mend the file that it names.")


def check_libraries() -> str:
    """Check that each installed library that warmbatch or one of its extras names is in the range that it names."""
    for wanted in _requirements():
        found = _version(wanted.name)
        is_missing = found is None and wanted.marker is None
        if is_missing or (found and not wanted.specifier.contains(found, prereleases=True)):
            state = f"is {found}" if found else "is missing"
            raise Refused(f'{wanted.name} {state}; run pip install "{wanted.name}{wanted.specifier}".')
    return ", ".join(f"{name} {found}" for name in _SHOWN if (found := _version(name))) + "."


def check_store(address: str) -> str:
    store = store_at(address)
    key = keys.doctor_probe(secrets.token_hex(8))
    store.create(key, [b"first"])
    try:
        is_overwritten = store.create(key, [b"second"]) or fetch(store, key) != b"first"
        is_listed = key in store.list(keys.DOCTOR_PROBES)
    finally:
        store.delete(key)
    if is_overwritten or not is_listed:
        raise Refused(f"{store} does not show a record as it was first written; use Amazon S3, MinIO or a directory.")
    find_fleet_id(store)  # Refuses a later format.
    return f"{store} can be written, read, listed and deleted from, and never overwrites."


def check_redis(url: str) -> str:
    broker = Broker.at(url)
    try:
        with broker.client() as client:
            facts = client.info()
            client.eval("return redis.call('time')", 0)
    except ResponseError as error:
        raise Refused(f"Redis at {broker} refused a command ({error}); let its user run INFO and scripts.") from None
    except RedisError as error:
        raise broker.explain(error) from None
    if fault := _fault_of_redis(facts):
        raise Refused(f"Redis at {broker} {fault}.")
    name = f"Valkey {facts['valkey_version']}" if "valkey_version" in facts else f"Redis {facts['redis_version']}"
    return f"{name} at {broker} runs scripts, and evicts nothing."


def _fault_of_redis(facts: dict[str, Any]) -> str | None:
    """Return what is wrong with a server and how to fix it, given its answer to INFO."""
    release = str(facts["redis_version"])
    if int(release.partition(".")[0]) < _OLDEST_REDIS:
        return f"is version {release}; use {_OLDEST_REDIS} or newer"
    if facts.get("cluster_enabled"):
        return "is a Redis Cluster; use a single server, or Sentinel"
    if facts.get("role") != "master":
        return "is a replica; give the master's address"
    policy = facts.get("maxmemory_policy", "noeviction")
    if policy != "noeviction":
        return f"may evict leases ({policy}); set maxmemory-policy to noeviction"
    return None


def _requirements() -> Iterator[Requirement]:
    return (each for each in map(Requirement, requires("warmbatch") or []) if each.name != "warmbatch")


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
