"""A user's side of a fleet: the store, and Redis where it is needed or would help."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import RedisError

from warmbatch.errors import store_errors_refused
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.state_cache import StateCache, find_fleet_id, find_or_create_fleet_id
from warmbatch.fleet.timings import Timings
from warmbatch.storage.addresses import unchecked_store_at
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def _unset(message: str) -> Refused:
    if "WARMBATCH_URL" in os.environ:
        message += " This command does not work through WARMBATCH_URL."
    return Refused(message)


class Connection:
    def __init__(self, store: str | None, broker: str | None, fail_fast: bool = False) -> None:
        """With `fail_fast`, a request to the store gives up within seconds instead of retrying through an outage."""
        self._store = unchecked_store_at(store, fail_fast) if store else None
        self._broker = Broker.at(broker) if broker else None
        self._cache: StateCache | None = None
        self._timings = Timings.from_environment()
        self._is_prepared = False

    @property
    def store(self) -> Store:
        if self._store is None:
            raise _unset(
                f"No store is set; give {option_name('store')} or WARMBATCH_STORE, a directory or s3://bucket/prefix."
            )
        return self._store

    @property
    def cache(self) -> StateCache | None:
        """The state in Redis, or None without a broker. Its fleet id is empty until there is a store that has one."""
        if self._broker and not (self._cache and self._cache.fleet):
            fleet = find_fleet_id(self._store) if self._store else None
            self._cache = StateCache(self._broker, fleet or "", self._timings.submit_lease_seconds)
        return self._cache

    @property
    def has_store(self) -> bool:
        return self._store is not None

    @contextmanager
    def required_cache(self) -> Iterator[StateCache]:
        if (cache := self.cache) is None:
            raise _unset(
                f"No broker is set; give {option_name('broker')} or WARMBATCH_BROKER, such as redis://127.0.0.1:6379/0."
            )
        try:
            yield cache
        except RedisError as error:
            raise Refused(str(cache.broker.explain(error))) from error

    def prepared_store(self) -> Store:
        with store_errors_refused():
            self.store.prepare()
        return self.store

    @contextmanager
    def submitting(self) -> Iterator[tuple[Store, StateCache]]:
        """Give the store and the cache, both of which a submission needs. The first call prepares the store."""
        if self._broker and not self._is_prepared:
            with store_errors_refused():
                self.store.prepare()
                find_or_create_fleet_id(self.store)
            self._is_prepared = True
        with self.required_cache() as cache:
            yield self.store, cache

    def now(self) -> float:
        """Return Redis's time if it can be had, else this machine's. Use it where a few minutes do not matter."""
        with suppress(RedisError):
            if cache := self.cache:
                return cache.now()
        return time.time()

    def announce(self, job_id: str, *, stop: bool) -> None:
        """Tell the fleet at once of a change that is in the store. With `stop`, also revoke the job's leases."""
        with suppress(RedisError):
            if cache := self.cache:
                cache.request_refresh(job_id)
                if stop:
                    (cached,) = cache.read_jobs([job_id])
                    cache.revoke(job_id, cached.running_shards(cache.now()))
