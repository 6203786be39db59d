"""The controller's heavy work, on threads and under leases, so that no pass waits for it."""

import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from redis import RedisError

from warmbatch.errors import safe_message
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.state_cache import BACKGROUND_LEASE, StateCache
from warmbatch.storage.records import ID

_AT_ONCE = 16
_SLOW_AT_ONCE = 4


class BackgroundTasks:
    def __init__(self, cache: StateCache, lease_manager: LeaseManager) -> None:
        self._cache = cache
        self._lease_manager = lease_manager
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="background")
        self._slow_threads = ThreadPoolExecutor(_SLOW_AT_ONCE, thread_name_prefix="slow")
        self._leases: dict[str, Lease] = {}

    @property
    def busy_ids(self) -> set[str]:
        """The ids of the jobs, runs, schedules and files for which this controller runs a task."""
        return set(self._leases.copy())

    def start(self, id: str, work: Callable[[], None], *, may_be_slow: bool = False) -> None:
        """Start the work, unless a controller already runs a task for this id.

        Nothing is queued or retried, so call it in every pass until the work is no longer needed. Work that may
        be slow has threads of its own, so that it keeps no job from ending.
        """
        if id not in self._leases and (lease := self._lease_manager.take(self._cache.job_key(id), BACKGROUND_LEASE)):
            self._leases[id] = lease
            (self._slow_threads if may_be_slow else self._threads).submit(self._run, id, work)

    def release_leases(self) -> None:
        self._lease_manager.release_all()

    def _run(self, id: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            log_warning("chore_failed", f"Work on {id}: {safe_message(error)} Trying again.", job=id)
            time.sleep(self._lease_manager.seconds / 4)
        finally:
            self._leases[id].release()
            with suppress(RedisError):
                self._cache.request_refresh(id if re.fullmatch(ID, id) else None)
            del self._leases[id]
