"""Calls a function with the fleet's store and Redis, in a child process under limits of time and memory."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from redis import RedisError

from warmbatch.fleet.events import raise_if_outage
from warmbatch.fleet.process import ProcessSettings
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.isolated.pool import ProcessDied, ProcessPool, TimedOut
from warmbatch.storage import keys
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError

Returned = TypeVar("Returned")

_MAX_DEATHS = 4

_connections: dict[str, tuple[Store, StateCache]] = {}  # A child process keeps its own from call to call.


class OverLimit(WarmbatchError):
    """The work cannot be done within the limits, so trying again would not help."""


class _RedisFailed(WarmbatchError):
    """It carries a `RedisError` to the parent."""


class Sandbox:
    def __init__(self, pool: ProcessPool, settings: ProcessSettings, store: Store, cache: StateCache) -> None:
        self._pool = pool
        self._settings = settings
        self._store = store
        self._fleet = cache.fleet

    def call(
        self, name: str, work: Callable[[Store, StateCache], Returned], is_wanted: Callable[[], bool] = lambda: True
    ) -> Returned:
        """Raise `OverLimit` if the work takes too long, or if processes keep dying of the work with this name.

        The deaths are counted in the store, and beforehand, since one may take the whole controller with it.
        """
        store = self._store
        folder = keys.work_attempts(name)
        if len(list(store.list(folder))) >= _MAX_DEATHS:
            store.delete_all(folder)
            raise OverLimit(
                f"{_MAX_DEATHS} processes ended while working on it; split the input, or raise the controllers' "
                "memory and their --work-memory."
            )
        store.create(folder + secrets.token_hex(4), [])
        has_died = False
        try:
            return self._pool.call(partial(_in_child, self._settings, self._fleet, work), is_wanted)
        except ProcessDied:
            has_died = True
            raise
        except TimedOut as error:
            raise OverLimit(f"{error}; simplify it, or raise the controllers' --work-timeout.") from None
        except _RedisFailed as error:
            raise RedisError(str(error)) from None
        finally:
            if not has_died:
                store.delete_all(folder)


def _in_child(settings: ProcessSettings, fleet: str, work: Callable[[Store, StateCache], Returned]) -> Returned:
    if fleet not in _connections:
        cache = StateCache(settings.broker, fleet, settings.timings.submit_lease_seconds)
        _connections[fleet] = unchecked_store_at(settings.store), cache
    store, cache = _connections[fleet]
    try:
        try:
            return work(store, cache)
        except Exception as error:
            raise_if_outage(error)  # An error's cause does not reach the parent.
            raise
    except RedisError as error:
        raise _RedisFailed(str(cache.broker.explain(error))) from None
