"""Takes tasks from the board. Every controller has a runner, so more controllers do more of them at once."""

import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from redis import RedisError

from warmbatch.errors import safe_message
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.state_cache import BACKGROUND_LEASE, StateCache
from warmbatch.fleet.user_work.sandbox import OverLimit, Sandbox
from warmbatch.fleet.user_work.tasks import Task, TaskBoard
from warmbatch.fleet.user_work.validation import ValidateInput
from warmbatch.isolated.pool import NoLongerWanted
from warmbatch.storage.store.base import Store

_AT_ONCE = 4
_AT_ONCE_FOR_AN_OWNER = 2
_AT_ONCE_WITH_NEWCOMERS = 8  # A team that has no task running need not wait for the others' slow ones.
_GRACE_SECONDS = 1.0  # A task that has done its work leaves the board a moment before it ends.


@dataclass
class _Running:
    task: Task
    lease: Lease
    unwanted_since: float | None = None

    def is_wanted(self) -> bool:
        since = self.unwanted_since
        return since is None or time.monotonic() < since + _GRACE_SECONDS


class TaskRunner:
    def __init__(self, store: Store, cache: StateCache, lease_manager: LeaseManager, sandbox: Sandbox) -> None:
        self._store = store
        self._cache = cache
        self._lease_manager = lease_manager
        self._sandbox = sandbox
        self._running: dict[str, _Running] = {}
        self._ended_at: dict[str, float] = {}

    def follow(self, board: TaskBoard) -> None:
        """Stop the tasks that have left the board, and start as many of its others as there is room for."""
        wanted = {task.id for task in board.tasks}
        running = list(self._running.copy().values())
        for each in running:
            each.unwanted_since = None if each.task.id in wanted else each.unwanted_since or time.monotonic()
        for task_id, ended_at in self._ended_at.copy().items():
            if ended_at < board.at:
                del self._ended_at[task_id]
        by_owner = Counter(each.task.owner for each in running)
        for task in board.tasks:
            own = by_owner[task.owner]
            is_newcomer = not own and isinstance(task, ValidateInput)
            limit = _AT_ONCE_WITH_NEWCOMERS if is_newcomer else _AT_ONCE
            has_room = own < _AT_ONCE_FOR_AN_OWNER and by_owner.total() < limit
            if has_room and task.id not in self._running and task.id not in self._ended_at and self._start(task):
                by_owner[task.owner] += 1

    def _start(self, task: Task) -> bool:
        if not (lease := self._lease_manager.take(self._cache.job_key(task.id), BACKGROUND_LEASE)):
            return False
        running = self._running[task.id] = _Running(task, lease)
        threading.Thread(target=self._run, args=(running,), name="task", daemon=True).start()
        return True

    def _run(self, running: _Running) -> None:
        task = running.task
        try:
            self._work_on(running)
        except Exception as error:
            log_warning("chore_failed", f"Work on {task.id}: {safe_message(error)} Trying again.", job=task.id)
            time.sleep(self._lease_manager.seconds / 4)
        finally:
            running.lease.release()
            with suppress(RedisError):
                ended_at = self._cache.now()
                self._cache.request_refresh(task.id)
                self._ended_at[task.id] = ended_at
            del self._running[task.id]

    def _work_on(self, running: _Running) -> None:
        task = running.task
        try:
            self._sandbox.call(task.id, task.run, running.is_wanted)
        except OverLimit as error:
            task.fail(self._store, self._cache, str(error))
        except NoLongerWanted:
            task.clear_up(self._store, self._cache)
