"""The controller's process. It reconciles while it is the leader, and takes tasks and submissions at all times."""

import threading
import time
from functools import partial
from typing import NoReturn

from redis import RedisError

from warmbatch.errors import StoreError, safe_message
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.controller.celery_submit import CelerySubmissions
from warmbatch.fleet.controller.pod_deletion_cost import PodDeletionCosts
from warmbatch.fleet.controller.reconcile import Controller
from warmbatch.fleet.events import Outage, log_event, log_warning
from warmbatch.fleet.metrics import ControllerMetrics
from warmbatch.fleet.probes import serve_probes
from warmbatch.fleet.process import ProcessSettings, connect, exit_now, on_signal_from_a_thread, within
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.state_cache import LEADER_LEASE, StateCache
from warmbatch.fleet.schedules.records import Schedule
from warmbatch.fleet.user_work.runner import TaskRunner
from warmbatch.fleet.user_work.sandbox import Sandbox
from warmbatch.fleet.user_work.tasks import read_board
from warmbatch.fleet.webhooks.delivery import Courier, subscribe
from warmbatch.fleet.webhooks.receivers import Receiver
from warmbatch.isolated.pool import ProcessPool
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused

_PASS_SECONDS = 0.2  # Passes begin at least this far apart.


class ControllerProcess:
    def __init__(
        self,
        settings: ProcessSettings,
        *,
        match_wait: float,
        declared_schedules: dict[str, Schedule] | None,
        pods: PodDeletionCosts | None,
        pool: ProcessPool,
        receivers: dict[str, Receiver] | None,
    ) -> None:
        """Without `receivers`, it leaves the teams' webhooks and their events as they are."""
        self._pool = pool
        self._receivers = receivers
        self._settings = settings
        self._match_wait = match_wait
        self._declared_schedules = declared_schedules
        self._pods = pods
        self._metrics = ControllerMetrics()
        self._submissions: CelerySubmissions | None = None
        self._background: BackgroundTasks | None = None
        self._sandbox: Sandbox | None = None
        self._leader_lease: Lease | None = None

    def run(self) -> NoReturn:
        on_signal_from_a_thread(partial(self._shut_down, 0))
        settings = self._settings
        try:
            if settings.port is not None:
                registry = self._metrics.registry
                serve_probes(settings.host, settings.port, self._check_liveness, self._check_readiness, registry)
            store, cache = connect(settings)
            lease_manager = LeaseManager(cache.redis, settings.lease_seconds)
            threading.Thread(target=lease_manager.renew_forever, name="leases", daemon=True).start()
            self._background = BackgroundTasks(cache, lease_manager)
            sandbox = self._sandbox = Sandbox(self._pool, settings, store, cache)
            self._submissions = CelerySubmissions(store, cache, sandbox, settings.timings)
            for team, receiver in (self._receivers or {}).items():
                Courier(store, team, receiver, settings.timings.refresh_seconds).start(self._is_leader)
            if self._pods:
                mark_pods = partial(self._pods.keep_marking, cache, self._is_leader, settings.lease_seconds / 4)
                threading.Thread(target=mark_pods, name="pods", daemon=True).start()
            log_event("controller_ready", f"The controller is watching {store} and {cache.broker}.")
            controller = Controller(
                store,
                cache,
                self._background,
                sandbox,
                self._metrics,
                timings=settings.timings,
                submitter_wait=settings.lease_seconds,
                match_wait=self._match_wait,
                declared_schedules=self._declared_schedules,
            )
            self._loop(store, cache, controller, TaskRunner(store, cache, lease_manager, sandbox), self._submissions)
        except Exception as error:
            log_warning("controller_failed", f"Error: {safe_message(error)}")
            self._shut_down(2 if isinstance(error, Refused) else 1)

    def _loop(
        self,
        store: Store,
        cache: StateCache,
        controller: Controller,
        runner: TaskRunner,
        submissions: CelerySubmissions,
    ) -> NoReturn:
        lease_seconds = self._settings.lease_seconds
        # Only this loop renews the leader's lease, so a controller that is stuck loses it.
        lease = Lease(LeaseManager(cache.redis, lease_seconds / 2), cache.controller_key, LEADER_LEASE)
        self._leader_lease = lease
        redis_outage = Outage("Redis")
        store_outage = Outage("Storage")
        dispatch_at = 0.0
        is_stale = True  # Its picture of the fleet may be wrong in ways that nobody will tell it.
        while True:
            began = time.monotonic()
            is_idle = False
            try:
                was_leader = lease.is_ours
                lease.had_gap = False
                if lease.hold():
                    if not was_leader:
                        log_event("controller_leading", "This controller has the lead.")
                    if redis_outage.is_on or (was_leader and lease.had_gap):
                        # Leases have lapsed or vanished under live workers, which need a moment to take them again.
                        dispatch_at = time.monotonic() + lease_seconds / 4
                    is_stale = is_stale or lease.had_gap or not was_leader
                    if is_stale:
                        if self._receivers is not None:
                            subscribe(store, self._receivers)
                        controller.start_afresh()
                        is_stale = False
                    is_idle = not controller.reconcile(dispatch=time.monotonic() >= dispatch_at)
                    self._metrics.last_pass.set_to_current_time()
                    store_outage.end()
                if board := controller.board if lease.is_ours else read_board(cache):
                    runner.follow(board)
                self._metrics.leading.set(lease.is_ours)
                submissions.maintain()
                redis_outage.end()
                if is_idle:
                    cache.wait_for_wakeup(min(1.0, lease_seconds / 10))
            except RedisError as error:
                is_stale = True
                redis_outage.note(str(cache.broker.explain(error)))
            except StoreError as error:
                is_stale = True
                store_outage.note(str(error))
            time.sleep(max(_PASS_SECONDS / 10, began + _PASS_SECONDS - time.monotonic()))

    def _is_leader(self) -> bool:
        return self._leader_lease is not None and self._leader_lease.is_ours

    def _check_liveness(self) -> str | None:
        if self._submissions and self._submissions.is_stalled:
            return "Submissions are waiting, and none is being taken."
        return None

    def _check_readiness(self) -> str | None:
        return self._check_liveness() if self._submissions else "The controller is connecting."

    def _shut_down(self, status: int) -> NoReturn:
        if self._leader_lease and self._background and self._sandbox:
            within(2.0, self._leader_lease.release, self._background.release_leases, self._sandbox.withdraw_attempts)
        exit_now(status)
