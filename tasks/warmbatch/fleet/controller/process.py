"""A controller's life: passes while it has the lead, and submissions from other Celery applications all the while."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from redis import RedisError

from warmbatch.errors import safe_message
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.controller.celery_submit import CelerySubmissions
from warmbatch.fleet.controller.pod_deletion_cost import PodDeletionCosts
from warmbatch.fleet.controller.reconcile import Controller
from warmbatch.fleet.events import Outage, event, trouble
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.probes import serve_probes
from warmbatch.fleet.process import ProcessSettings, connect, exit_now, on_signal_from_a_thread, within
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.state_cache import LEADER_LEASE, StateCache
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused, StoreError

PASS_SECONDS = 0.2  # The least from one pass to the next.

MakeDuty = Callable[[Store, StateCache, BackgroundTasks, ControllerMetrics], Callable[[float], None]]


class ControllerProcess:
    def __init__(
        self, settings: ProcessSettings, match_wait: float, duty: MakeDuty, pods: PodDeletionCosts | None
    ) -> None:
        self._settings, self._match_wait, self._make_duty, self._pods = settings, match_wait, duty, pods
        self._metrics = ControllerMetrics()
        self._submissions: CelerySubmissions | None = None
        self._background: BackgroundTasks | None = None
        self._leader_lease: Lease | None = None

    def run(self) -> NoReturn:
        on_signal_from_a_thread(partial(self._shut_down, 0))
        settings = self._settings
        try:
            if settings.port is not None:
                serve_probes(
                    settings.host, settings.port, self._check_liveness, self._check_readiness, self._metrics.registry
                )
            store, board = connect(settings)
            lease_manager = LeaseManager(board.redis, settings.lease_seconds)
            threading.Thread(target=lease_manager.renew_forever, name="leases", daemon=True).start()
            self._background, self._submissions = BackgroundTasks(board, lease_manager), CelerySubmissions(store, board)
            if self._pods:
                arguments = (
                    board,
                    lambda: bool(self._leader_lease and self._leader_lease.is_ours),
                    settings.lease_seconds / 4,
                )
                threading.Thread(target=self._pods.keep_marking, args=arguments, name="pods", daemon=True).start()
            event("controller_ready", f"The controller is watching {store} and {board.broker}.")
            parts = store, board, self._background, self._metrics
            duty, patience = self._make_duty(*parts), settings.lease_seconds
            controller = Controller(*parts, duty=duty, patience=patience, match_wait=self._match_wait)
            self._loop(board, controller, self._submissions)
        except Exception as error:
            trouble("controller_failed", f"Error: {safe_message(error)}")
            self._shut_down(2 if isinstance(error, Refused) else 1)

    def _loop(self, board: StateCache, controller: Controller, submissions: CelerySubmissions) -> NoReturn:
        # Renewed by the passes themselves, so a controller that is stuck loses it.
        self._leader_lease = leader_lease = Lease(
            LeaseManager(board.redis, self._settings.lease_seconds / 2), board.controller_key, LEADER_LEASE
        )
        redis_outage, store_outage, dispatch_at = Outage("Redis"), Outage("Storage"), 0.0
        while True:
            began, is_idle = time.monotonic(), False
            try:
                was_leading, leader_lease.had_gap = leader_lease.is_ours, False
                if leader_lease.hold():
                    if not was_leading:
                        event("controller_leading", "This controller has the lead.")
                    if redis_outage.is_on or (was_leading and leader_lease.had_gap):
                        # Leases have lapsed or vanished under living workers, who need a moment to take them again.
                        dispatch_at = time.monotonic() + self._settings.lease_seconds / 4
                    is_idle = not controller.run_pass(dispatch=time.monotonic() >= dispatch_at)
                    self._metrics.last_pass.set_to_current_time()
                    store_outage.end()
                self._metrics.leading.set(leader_lease.is_ours)
                submissions.maintain()
                redis_outage.end()
                if is_idle:
                    board.wait_for_wakeup(min(1.0, self._settings.lease_seconds / 10))
            except RedisError as error:
                redis_outage.note(str(board.broker.explain(error)))
            except StoreError as error:
                store_outage.note(str(error))
            time.sleep(max(PASS_SECONDS / 10, began + PASS_SECONDS - time.monotonic()))

    def _check_liveness(self) -> str | None:
        return (
            "Submissions are waiting, and none is being taken."
            if self._submissions and self._submissions.is_stalled
            else None
        )

    def _check_readiness(self) -> str | None:
        return self._check_liveness() if self._submissions else "The controller is connecting."

    def _shut_down(self, status: int) -> NoReturn:
        if self._leader_lease and self._background:
            within(2.0, self._leader_lease.release, self._background.give_up)
        exit_now(status)
