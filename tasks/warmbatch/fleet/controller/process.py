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
from warmbatch.fleet.redis.state_cache import LEAD, StateCache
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
        self._intake: CelerySubmissions | None = None
        self._chores: BackgroundTasks | None = None
        self._lead: Lease | None = None

    def run(self) -> NoReturn:
        on_signal_from_a_thread(partial(self._leave, 0))
        settings = self._settings
        try:
            if settings.port is not None:
                serve_probes(settings.host, settings.port, self._illness, self._unreadiness, self._metrics.registry)
            store, board = connect(settings)
            keeper = LeaseManager(board.redis, settings.lease_seconds)
            threading.Thread(target=keeper.renew_for_ever, name="leases", daemon=True).start()
            self._chores, self._intake = BackgroundTasks(board, keeper), CelerySubmissions(store, board)
            if self._pods:
                arguments = board, lambda: bool(self._lead and self._lead.is_ours), settings.lease_seconds / 4
                threading.Thread(target=self._pods.keep_marking, args=arguments, name="pods", daemon=True).start()
            event("controller_ready", f"The controller is watching {store} and {board.broker}.")
            parts = store, board, self._chores, self._metrics
            duty, patience = self._make_duty(*parts), settings.lease_seconds
            controller = Controller(*parts, duty=duty, patience=patience, match_wait=self._match_wait)
            self._loop(board, controller, self._intake)
        except Exception as error:
            trouble("controller_failed", f"Error: {safe_message(error)}")
            self._leave(2 if isinstance(error, Refused) else 1)

    def _loop(self, board: StateCache, controller: Controller, intake: CelerySubmissions) -> NoReturn:
        # Renewed by the passes themselves, so a controller that is stuck loses it.
        self._lead = lead = Lease(
            LeaseManager(board.redis, self._settings.lease_seconds / 2), board.controller_key, LEAD
        )
        redis_outage, store_outage, dispatch_at = Outage("Redis"), Outage("Storage"), 0.0
        while True:
            began, is_idle = time.monotonic(), False
            try:
                was_leading, lead.had_gap = lead.is_ours, False
                if lead.hold():
                    if not was_leading:
                        event("controller_leading", "This controller has the lead.")
                    if redis_outage.is_on or (was_leading and lead.had_gap):
                        # Leases have lapsed or vanished under living workers, who need a moment to take them again.
                        dispatch_at = time.monotonic() + self._settings.lease_seconds / 4
                    is_idle = not controller.run_pass(dispatch=time.monotonic() >= dispatch_at)
                    self._metrics.last_pass.set_to_current_time()
                    store_outage.end()
                self._metrics.leading.set(lead.is_ours)
                intake.look_after()
                redis_outage.end()
                if is_idle:
                    board.wait_for_nudge(min(1.0, self._settings.lease_seconds / 10))
            except RedisError as error:
                redis_outage.note(str(board.broker.explain(error)))
            except StoreError as error:
                store_outage.note(str(error))
            time.sleep(max(PASS_SECONDS / 10, began + PASS_SECONDS - time.monotonic()))

    def _illness(self) -> str | None:
        return "Submissions are waiting, and none is being taken." if self._intake and self._intake.is_deaf else None

    def _unreadiness(self) -> str | None:
        return self._illness() if self._intake else "The controller is connecting."

    def _leave(self, status: int) -> NoReturn:
        if self._lead and self._chores:
            within(2.0, self._lead.release, self._chores.give_up)
        exit_now(status)
