"""Calls a function with the fleet's store and Redis, in a child process under limits of time and memory."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TypeVar

from redis import RedisError

from warmbatch.fleet.events import raise_if_outage
from warmbatch.fleet.process import ProcessSettings
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.isolated.pool import NoLongerWanted, ProcessDied, ProcessPool, TimedOut
from warmbatch.storage import keys
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError

Returned = TypeVar("Returned")

_MAX_DEATHS = 4
_BLAMELESS_PER_DEATH = 5  # So many deaths of a whole controller count as one, if the work was small at the time.
_BLAMED = "-blamed"
_DEATHS_OF_A_SUSPECT = 2  # Suspects run one at a time, so that none is blamed for another that kills the controller.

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
        self._suspects_turn = threading.Lock()
        self._attempts: dict[str, str] = {}  # The keys of those that have not died, by the name of their work.

    def call(
        self, name: str, work: Callable[[Store, StateCache], Returned], is_wanted: Callable[[], bool] = lambda: True
    ) -> Returned:
        """Raise `OverLimit` if the work takes too long, or if processes keep dying of the work with this name.

        The deaths are counted in the store, and beforehand, since one may take the whole controller with it. But
        controllers also die of other causes, so work is blamed in full only if its process died alone, or was large.
        """
        store = self._store
        folder = keys.work_attempts(name)
        if left_over := self._attempts.get(name):  # The store was down when that one ended.
            self._withdraw(left_over)
        attempts = list(store.list(folder))
        blamed = sum(key.endswith(_BLAMED) for key in attempts)
        deaths = blamed + (len(attempts) - 2 * blamed) // _BLAMELESS_PER_DEATH
        if deaths >= _MAX_DEATHS:
            store.delete_all(folder)
            raise OverLimit(
                "Too many processes ended while working on it; split the input, or raise the controllers' "
                "memory and their --work-memory."
            )
        with self._alone(is_wanted) if deaths >= _DEATHS_OF_A_SUSPECT else nullcontext(), self._attempt(name) as blame:
            try:
                return self._pool.call(partial(_in_child, self._settings, self._fleet, work), is_wanted, on_large=blame)
            except TimedOut as error:
                raise OverLimit(f"{error}; simplify it, or raise the controllers' --work-timeout.") from None
            except _RedisFailed as error:
                raise RedisError(str(error)) from None

    def withdraw_attempts(self) -> None:
        """Call it before the controller ends in good order, which is no fault of the work that is running."""
        for key in self._attempts.copy().values():
            self._withdraw(key)

    def _withdraw(self, key: str) -> None:
        self._store.delete(key + _BLAMED)
        self._store.delete(key)

    @contextmanager
    def _attempt(self, name: str) -> Iterator[Callable[[], object]]:
        """Yield a function that blames the work for this attempt's death, should it die."""
        folder = keys.work_attempts(name)
        self._attempts[name] = folder + secrets.token_hex(4)
        self._store.create(self._attempts[name], [])
        blame = partial(self._store.create, self._attempts[name] + _BLAMED, [])
        has_died = False
        try:
            yield blame
        except ProcessDied:
            has_died = True
            blame()
            raise
        finally:
            if not has_died:
                self._store.delete_all(folder)
            self._attempts.pop(name, None)

    @contextmanager
    def _alone(self, is_wanted: Callable[[], bool]) -> Iterator[None]:
        while not self._suspects_turn.acquire(timeout=0.5):
            if not is_wanted():
                raise NoLongerWanted
        try:
            yield
        finally:
            self._suspects_turn.release()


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
