"""The checks of `doctor` that need no model library. Each returns what it found, or raises what to fix."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement
from redis import RedisError, ResponseError

from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.state_cache import find_fleet
from warmbatch.storage import keys
from warmbatch.storage.addresses import store_at
from warmbatch.storage.store.base import fetch
from warmbatch_worker.errors import Refused

_SHOWN = ("warmbatch", "torch", "transformers", "habana-torch-plugin", "optimum-habana", "neural-compressor-pt")
_OLDEST_REDIS = 6


def check_libraries() -> str:
    """Every installed library that warmbatch or one of its extras names must be in the range that it names."""
    for wanted in _requirements():
        found = _version(wanted.name)
        is_missing = found is None and wanted.marker is None
        if is_missing or (found and not wanted.specifier.contains(found, prereleases=True)):
            state = f"is {found}" if found else "is missing"
            raise Refused(f'{wanted.name} {state}; run pip install "{wanted.name}{wanted.specifier}".')
    return ", ".join(f"{name} {found}" for name in _SHOWN if (found := _version(name))) + "."


def check_store(address: str) -> str:
    store, key = store_at(address), keys.checkup(secrets.token_hex(8))
    store.create(key, [b"first"])
    try:
        is_overwritten = store.create(key, [b"second"]) or fetch(store, key) != b"first"
        is_listed = key in store.list(keys.CHECKUPS)
    finally:
        store.delete(key)
    if is_overwritten or not is_listed:
        raise Refused(f"{store} does not show a record as it was first written; use Amazon S3, MinIO or a directory.")
    find_fleet(store)  # Refuses a later format.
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
    release, policy = str(facts["redis_version"]), facts.get("maxmemory_policy", "noeviction")
    faults = {
        f"is version {release}; use {_OLDEST_REDIS} or newer": int(release.partition(".")[0]) < _OLDEST_REDIS,
        "is a Redis Cluster; use a single server, or Sentinel": facts.get("cluster_enabled"),
        "is a replica; give the master's address": facts.get("role") != "master",
        f"may evict leases ({policy}); set maxmemory-policy to noeviction": policy != "noeviction",
    }
    if fault := next((text for text, applies in faults.items() if applies), None):
        raise Refused(f"Redis at {broker} {fault}.")
    name = f"Valkey {facts['valkey_version']}" if "valkey_version" in facts else f"Redis {release}"
    return f"{name} at {broker} runs scripts, and evicts nothing."


def _requirements() -> Iterator[Requirement]:
    return (each for each in map(Requirement, requires("warmbatch") or []) if each.name != "warmbatch")


def _version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
