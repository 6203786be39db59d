"""The worker's process. It connects, warms up, serves job after job, and hands its shards back when it stops."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import BrokerError, StoreError, safe_message
from warmbatch.fleet import queues
from warmbatch.fleet.events import Outage, log_event, log_warning
from warmbatch.fleet.metrics import WorkerMetrics
from warmbatch.fleet.probes import serve_probes
from warmbatch.fleet.process import ProcessSettings, connect, exit_now, on_signal_from_a_thread, within
from warmbatch.fleet.redis.leases import RENEWALS, LeaseManager
from warmbatch.fleet.redis.registry import WorkerFailure, WorkerGroup, WorkerInfo, post_worker
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.redis.switch_requests import read_switch
from warmbatch.fleet.worker.consumer import ShardConsumer
from warmbatch.fleet.worker.engine_switcher import EngineSwitcher, Handover
from warmbatch.fleet.worker.served_model import SelectEngine
from warmbatch.fleet.worker.shard_task import WorkerContext
from warmbatch.fleet.worker.weight_updates import WeightUpdater
from warmbatch.jobs.chunks import WorkerIdentity
from warmbatch.jobs.records import FORMAT
from warmbatch.storage.store.base import Store
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.config.fingerprint import precision_of
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.profile import WorkerProfile
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.worker import Worker

_HAND_BACK_SECONDS = 6.0  # With the last calls to Redis, a worker is gone within 10 seconds.
_OUTAGES = (StoreError, BrokerError, RedisError)

# It loads the model, given the store and what to call to choose the engine, if a rank dies, and as each phase begins.
StartWorker = Callable[[Store, SelectEngine, OnLost, Callable[[str], None]], tuple[Worker, WeightUpdater | None]]


@dataclass(frozen=True)
class _Serving:
    """The parts that exist once the model is warm."""

    context: WorkerContext
    shard_consumer: ShardConsumer
    celery_consumer: queues.CeleryConsumer


class WorkerProcess:
    def __init__(self, settings: ProcessSettings, model: str, revision: str, stall_seconds: float) -> None:
        self._settings = settings
        self._stall_seconds = stall_seconds
        self._switcher = EngineSwitcher()
        handover = self._switcher.handover
        self._info = WorkerInfo(
            name=handover.name or f"{socket.gethostname()}-{secrets.token_hex(3)}",
            fleet="",
            format=FORMAT,
            model=model,
            revision=revision,
            lease_seconds=settings.lease_seconds,
            model_version=handover.model_version,
            **(handover.engine._asdict() if handover.engine else {}),
        )
        self._info_lock = threading.Lock()
        self._metrics = WorkerMetrics()
        self._shutdown_cause: Future[str | None] = Future()
        self._shutdown_lock = threading.Lock()
        self._got_signal = False
        self._cache: StateCache | None = None
        self._updater: WeightUpdater | None = None
        self._serving: _Serving | None = None

    def run(self, start: StartWorker) -> NoReturn:
        """Warm up and serve until the process ends. Call it on the main thread, which becomes the engine's."""
        on_signal_from_a_thread(self._on_signal)
        try:
            worker = self._start_up(start)
        except Exception as error:
            self._restart_without_followed_engine(error)
            self._shut_down(safe_message(error), status=2 if isinstance(error, Refused) else 1)
        try:
            worker.serve()
        except Exception as error:
            failure = safe_message(error)
            # If a harmless request fails too, the fault is this worker's and no row's.
            self._shut_down(failure, blame_rows=worker.is_healthy())
        self._shut_down()

    def _start_up(self, start: StartWorker) -> Worker:
        settings = self._settings
        if settings.port is not None:
            registry = self._metrics.registry
            serve_probes(settings.host, settings.port, self._check_liveness, self._check_readiness, registry)
        store, cache = connect(settings)
        self._cache = cache
        self._info = replace(self._info, fleet=cache.fleet)
        lease_manager = LeaseManager(cache.redis, settings.lease_seconds)
        threading.Thread(target=self._heartbeat, args=(cache, lease_manager), name="heartbeat", daemon=True).start()
        log_event("worker_starting", f"Worker {self._info.name} is loading {self._info.model}.", worker=self._info.name)
        self._enter_phase("download")
        worker, self._updater = start(store, partial(self._select_engine, store), self._on_rank_lost, self._enter_phase)
        base_profile = worker.profile
        if self._updater:
            self._updater.on_failure = self._post_failure
            self._enter_phase("waiting for weights")
            self._updater.wait_for_weights()
        self._start_consuming(store, cache, lease_manager, worker, base_profile)
        return worker

    def _select_engine(self, store: Store, models: Models, settings: WorkerSettings) -> WorkerSettings:
        """Choose the engine, and let the controller know of a pinned job's, so that it does not give the job up."""
        selected = self._switcher.select(store, self._info.model, models, settings)
        if followed := self._switcher.followed:
            with suppress(RedisError):
                self._post_info(model_version=models.main.version, **followed._asdict())
        return selected

    def _restart_without_followed_engine(self, error: Exception) -> None:
        """Start again if the worker took a job's engine and cannot warm up with it, except in an outage.

        If the worker ended instead, its successor would follow the same job, and no other job would be served.
        """
        if self._switcher.followed and not self._serving and not isinstance(error, _OUTAGES):
            log_warning("engine_unusable", f"Starting again, without the job's engine: {safe_message(error)}")
            self._shut_down(handover=self._switcher.give_up_followed(self._info.name))

    def _start_consuming(
        self, store: Store, cache: StateCache, lease_manager: LeaseManager, worker: Worker, profile: WorkerProfile
    ) -> None:
        """Join the queue of the workers that answer alike. `profile` is from before any published weights came."""
        timings = self._settings.timings
        served: dict[str, Any] = {
            "model_version": profile.version,
            "dtype": profile.dtype,
            "engine": profile.engine,
            "variant": profile.variant,
            "agreement": profile.agreement,
            "settings": profile.settings,
            "context": profile.context,
            "adapters": tuple(sorted(profile.adapters.items())),
            "follows_weights": bool(self._updater),
        }
        group = WorkerGroup.of(replace(self._info, **served))
        context = WorkerContext(
            store=store,
            worker=worker,
            identity=WorkerIdentity(self._info.name, profile.device, worker.profile.version),
            chunk_seconds=timings.chunk_seconds,
            shutdown_cause=self._shutdown_cause,
            cache=cache,
            metrics=self._metrics,
        )
        shard_consumer = ShardConsumer(context, lease_manager, group, self._updater)
        celery_consumer = queues.CeleryConsumer(
            queues.shard_app(cache.broker),
            queue=group.queue(cache.fleet),
            name=queues.RUN_SHARD,
            task=shard_consumer.take,
            stalled_seconds=timings.stalled_consumer_seconds,
        )
        self._serving = _Serving(context, shard_consumer, celery_consumer)
        celery_consumer.start()
        self._metrics.watch(self._info.model, worker)
        self._metrics.open_shards.set_function(lambda: shard_consumer.open_shards)
        self._metrics.ready.set_function(lambda: self._check_readiness() is None)
        with suppress(RedisError):
            self._post_info(state="ready", phase="", device=profile.device, engines=self._switcher.engines, **served)
        seconds = round(sum(profile.startup.values()), 1)
        precision = precision_of(profile.dtype, profile.variant)
        message = f"Ready after {seconds} s: {self._info.model} on {profile.device}, {precision}."
        log_event("worker_ready", message, worker=self._info.name, startup=profile.startup, **served)

    @property
    def _step_seconds(self) -> float:
        return self._serving.context.worker.step_seconds if self._serving else 0.0

    def _check_liveness(self) -> str | None:
        """Say what a restart would mend. An outage of Redis or of the store is not such a thing."""
        if self._step_seconds > self._stall_seconds:
            return f"The engine has made no progress for {self._step_seconds:.0f} s."
        if self._serving and self._serving.celery_consumer.is_stalled:
            return "Shards are waiting, and this worker is not being given any."
        return None

    def _check_readiness(self) -> str | None:
        return self._check_liveness() if self._info.state == "ready" else f"The worker's state is {self._info.state}."

    def _heartbeat(self, cache: StateCache, lease_manager: LeaseManager) -> None:
        outage = Outage("Redis")
        was_stuck = False
        while True:
            try:
                if self._serving:
                    self._serving.celery_consumer.check_queue(cache.redis)
                lease_manager.renew_all()
                self._post_info()
                self._switch_if_asked(cache)
                outage.end()
            except RedisError as error:
                outage.note(str(cache.broker.explain(error)))
            time.sleep(lease_manager.seconds / RENEWALS)
            # It must be stuck twice in a row, because a process that was frozen sees a long step when it wakes.
            is_stuck = self._step_seconds > 2 * self._stall_seconds
            if is_stuck and was_stuck:
                self._shut_down("The engine stopped making progress.", blame_rows=True)
            was_stuck = is_stuck

    def _switch_if_asked(self, cache: StateCache) -> None:
        info = self._info
        if info.state != "ready" or not info.engines:
            return
        engine = read_switch(cache.redis, cache.fleet, info.name)
        if engine and engine in info.engines and engine != info.pinned_engine:
            log_event("engine_switch", f"Restarting with the {engine.engine} engine, to which a job is pinned.")
            handover = self._switcher.switch_to(info.name, engine)
            self._post_info(state="starting", phase="restart", **engine._asdict())
            # The heartbeat must go on, since the leases hold until the shards are handed back.
            threading.Thread(target=partial(self._shut_down, handover=handover), name="restart", daemon=True).start()

    def _post_info(self, failure: str | None = None, **changes: Any) -> None:
        """Update this worker's entry in the registry. The controller hears of any `changes` at once."""
        with self._info_lock:
            self._info = replace(self._info, **changes)
            if (cache := self._cache) is None:
                return
            now = cache.now()
            self._info = replace(self._info, seen_at=now, started_at=self._info.started_at or now)
            if self._serving:
                context = self._serving.context
                self._info = replace(self._info, shards=self._serving.shard_consumer.open_shards, rows=context.rows)
                if self._updater:
                    self._info = replace(self._info, weights=context.worker.profile.version)
                failure = failure or context.last_failure
                context.last_failure = None
            if failure:
                self._info = replace(self._info, last_failure=WorkerFailure(now, failure))
            post_worker(cache.redis, self._info)
            if changes:
                cache.request_refresh()

    def _post_failure(self, message: str) -> None:
        with suppress(RedisError):
            self._post_info(message)

    def _enter_phase(self, name: str) -> None:
        """Record the phase of the start-up, for the next heartbeat to post."""
        with self._info_lock:
            self._info = replace(self._info, phase=name)

    def _on_rank_lost(self, error: WarmbatchError) -> NoReturn:
        """Treat a rank's death as the worker's own, so that a row that kills ranks is found."""
        self._restart_without_followed_engine(error)
        self._shut_down(safe_message(error), blame_rows=True, status=2 if isinstance(error, Refused) else 1)

    def _on_signal(self) -> NoReturn:
        self._got_signal = True  # A restart that has begun must end the process instead.
        self._shut_down()

    def _shut_down(
        self, failure: str | None = None, *, blame_rows: bool = False, status: int = 1, handover: Handover | None = None
    ) -> NoReturn:
        """Hand back the shards and exit, or restart if there is a handover.

        With `blame_rows`, the failure counts against the rows that were running.
        """
        self._shutdown_lock.acquire()  # A second caller waits here until the process ends.
        cause = failure if blame_rows else None
        self._shutdown_cause.set_result(cause)
        if failure:
            log_warning("worker_failed", f"Error: {failure}", worker=self._info.name)

        def post_final_state() -> None:
            with suppress(RedisError):
                self._post_info(failure, state="failed" if failure else "stopped")

        if self._serving:
            self._serving.context.worker.stop()
        if not handover:
            within(1.0, post_final_state)
        if self._serving:
            self._serving.shard_consumer.hand_back(cause, _HAND_BACK_SECONDS)
        if self._updater:
            within(1.0, self._updater.close)
        if handover:
            if not self._got_signal:
                self._switcher.restart(handover)
            within(1.0, post_final_state)
        log_event("worker_stopped", f"Worker {self._info.name} has stopped.", worker=self._info.name)
        exit_now(status if failure else 0)
