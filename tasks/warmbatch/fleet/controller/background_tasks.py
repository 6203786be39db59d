"""The controller's heavy work, on threads and under leases, so that no pass waits for it."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from redis import RedisError

from warmbatch.errors import safe_message
from warmbatch.fleet.events import trouble
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.state_cache import BACKGROUND_LEASE, StateCache

_AT_ONCE = 16


class BackgroundTasks:
    def __init__(self, board: StateCache, lease_manager: LeaseManager) -> None:
        self._board, self._lease_manager = board, lease_manager
        self._pool = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="chore")
        self._leases: dict[str, Lease] = {}

    @property
    def busy_jobs(self) -> set[str]:
        return set(self._leases.copy())

    def start(self, job_id: str, work: Callable[[], None]) -> None:
        """Unless one is under way for this job, run or schedule on any controller. Ask again until it is done."""
        if job_id not in self._leases and (
            lease := self._lease_manager.take(self._board.job_key(job_id), BACKGROUND_LEASE)
        ):
            self._leases[job_id] = lease
            self._pool.submit(self._run, job_id, work)

    def give_up(self) -> None:
        self._lease_manager.release_all()

    def _run(self, job_id: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            trouble("chore_failed", f"Work on {job_id}: {safe_message(error)} Trying again.", job=job_id)
            time.sleep(self._lease_manager.seconds / 4)
        finally:
            self._leases[job_id].release()
            with suppress(RedisError):
                self._board.ring()
            del self._leases[job_id]
