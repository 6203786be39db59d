"""A worker's life: connect, warm up, serve job after job, and hand everything back."""

import secrets
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NoReturn

from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import safe_message
from warmbatch.fleet import queues
from warmbatch.fleet.events import Outage, event, trouble
from warmbatch.fleet.metrics import WorkerMetrics
from warmbatch.fleet.probes import serve_probes
from warmbatch.fleet.process import ProcessSettings, connect, exit_now, on_signal_from_a_thread, within
from warmbatch.fleet.redis.leases import RENEWALS, LeaseManager
from warmbatch.fleet.redis.registry import Pool, WorkerFailure, WorkerInfo, post_worker
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.worker.consumer import ShardConsumer
from warmbatch.fleet.worker.shard_task import WorkerContext
from warmbatch.fleet.worker.weight_updates import WeightUpdater
from warmbatch.jobs.chunks import WorkerIdentity
from warmbatch.jobs.records import FORMAT
from warmbatch.jobs.runner.shard_runner import CHUNK_SECONDS
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError
from warmbatch_worker.ranks.group import OnLost
from warmbatch_worker.worker import Worker, WorkerProfile

_HAND_BACK_SECONDS = 6.0  # With the last calls to Redis, a worker is gone within 10.


class WorkerProcess:
    def __init__(self, settings: ProcessSettings, model: str, revision: str, stall_seconds: float) -> None:
        self._settings, self._stall_seconds = settings, stall_seconds
        name = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._info = WorkerInfo(name, "", FORMAT, model, revision, settings.lease_seconds)
        self._metrics = WorkerMetrics()
        self._shutdown_cause: Future[str | None] = Future()
        self._shutting_down, self._posting = threading.Lock(), threading.Lock()
        self._board: StateCache | None = None
        self._updater: WeightUpdater | None = None
        self._serving: tuple[WorkerContext, ShardConsumer, queues.Consumer] | None = None

    def run(
        self, start: Callable[[Store, OnLost, Callable[[str], None]], tuple[Worker, WeightUpdater | None]]
    ) -> NoReturn:
        """Call it on the main thread, which becomes the engine's."""
        on_signal_from_a_thread(self._shut_down)
        settings = self._settings
        try:
            if settings.port is not None:
                serve_probes(
                    settings.host, settings.port, self._check_liveness, self._check_readiness, self._metrics.registry
                )
            store, board = connect(settings)
            self._board, lease_manager = board, LeaseManager(board.redis, settings.lease_seconds)
            self._info = replace(self._info, fleet=board.fleet)
            threading.Thread(target=self._heartbeat, args=(board, lease_manager), name="heartbeat", daemon=True).start()
            event("worker_starting", f"Worker {self._info.name} is loading {self._info.model}.", worker=self._info.name)
            self._enter_phase("download")
            worker, self._updater = start(store, self._lose_rank, self._enter_phase)
            first = worker.profile
            if self._updater:
                self._updater.on_failure = self._note_failure
                self._enter_phase("waiting for weights")
                self._updater.wait_for_weights()
            self._take_shards(store, board, lease_manager, worker, first)
        except Exception as error:
            self._shut_down(safe_message(error), status=2 if isinstance(error, Refused) else 1)
        try:
            worker.serve()
        except Exception as error:
            failure = safe_message(error)
            # If a harmless request fails too, the fault is this worker's and no row's.
            self._shut_down(failure, blame_rows=worker.is_sound())
        self._shut_down()

    def _take_shards(
        self, store: Store, board: StateCache, lease_manager: LeaseManager, worker: Worker, profile: WorkerProfile
    ) -> None:
        """`profile` is the one that it started with."""
        metrics = self._metrics
        facts: dict[str, Any] = {"model_version": profile.version, "dtype": profile.dtype, "engine": profile.engine}
        facts |= {"variant": profile.variant, "agreement": profile.agreement}
        facts |= {"settings": profile.settings, "context": profile.context}
        facts |= {"adapters": tuple(sorted(profile.adapters.items())), "follows_weights": bool(self._updater)}
        group = Pool.of(replace(self._info, **facts))
        context = WorkerContext(
            store=store,
            worker=worker,
            identity=WorkerIdentity(self._info.name, profile.device, worker.profile.version),
            chunk_seconds=CHUNK_SECONDS,
            shutdown_cause=self._shutdown_cause,
            board=board,
            metrics=metrics,
        )
        shard_consumer = ShardConsumer(context, lease_manager, group, self._updater)
        consumer = queues.Consumer(
            queues.shard_app(board.broker), group.queue(board.fleet), queues.RUN_SHARD, shard_consumer.take
        )
        self._serving = context, shard_consumer, consumer
        consumer.start()
        metrics.watch(self._info.model, worker)
        metrics.open_shards.set_function(lambda: shard_consumer.open_shards)
        metrics.ready.set_function(lambda: self._check_readiness() is None)
        with suppress(RedisError):
            self._post(state="ready", phase="", device=profile.device, **facts)
        seconds = round(sum(profile.startup.values()), 1)
        message = f"Ready after {seconds} s: {self._info.model} on {profile.device}, {profile.dtype}."
        event("worker_ready", message, worker=self._info.name, startup=profile.startup, **facts)

    def _check_liveness(self) -> str | None:
        """Never an outage of Redis or the store, which a restart would not mend."""
        if self._serving:
            context, _, consumer = self._serving
            if context.worker.step_seconds > self._stall_seconds:
                return f"The engine has made no progress for {context.worker.step_seconds:.0f} s."
            if consumer.is_stalled:
                return "Shards are waiting, and this worker is not being given any."
        return None

    def _check_readiness(self) -> str | None:
        return self._check_liveness() if self._info.state == "ready" else f"The worker's state is {self._info.state}."

    def _heartbeat(self, board: StateCache, lease_manager: LeaseManager) -> None:
        outage, was_stuck = Outage("Redis"), False
        while True:
            try:
                if self._serving:
                    self._serving[2].check_queue(board.redis)
                lease_manager.renew_all()
                self._post()
                outage.end()
            except RedisError as error:
                outage.note(str(board.broker.explain(error)))
            time.sleep(lease_manager.seconds / RENEWALS)
            # Twice in a row, because a process that was frozen sees a long step when it wakes.
            stuck = bool(self._serving and self._serving[0].worker.step_seconds > 2 * self._stall_seconds)
            if stuck and was_stuck:
                self._shut_down("The engine stopped making progress.", blame_rows=True)
            was_stuck = stuck

    def _post(self, failure: str | None = None, **changes: Any) -> None:
        with self._posting:
            self._info = replace(self._info, **changes)
            if (board := self._board) is None:
                return
            now = board.now()
            update: dict[str, Any] = {"seen_at": now, "started_at": self._info.started_at or now}
            if self._serving:
                context, shard_consumer, _ = self._serving
                update |= {"shards": shard_consumer.open_shards, "rows": context.rows}
                update |= {"weights": context.worker.profile.version} if self._updater else {}
                failure, context.last_failure = failure or context.last_failure, None
            if failure:
                update["last_failure"] = WorkerFailure(now, failure)
            self._info = replace(self._info, **update)
            post_worker(board.redis, self._info)
            if changes:
                board.ring()

    def _note_failure(self, message: str) -> None:
        with suppress(RedisError):
            self._post(message)

    def _enter_phase(self, name: str) -> None:
        """The next heartbeat tells it."""
        with self._posting:
            self._info = replace(self._info, phase=name)

    def _lose_rank(self, error: WarmbatchError) -> NoReturn:
        """It counts as a death, so that a row that kills ranks is found."""
        self._shut_down(safe_message(error), blame_rows=True, status=2 if isinstance(error, Refused) else 1)

    def _shut_down(self, failure: str | None = None, *, blame_rows: bool = False, status: int = 1) -> NoReturn:
        self._shutting_down.acquire()  # Whoever comes second waits for the end.
        self._shutdown_cause.set_result(cause := failure if blame_rows else None)
        if failure:
            trouble("worker_failed", f"Error: {failure}", worker=self._info.name)

        def say_so() -> None:
            with suppress(RedisError):
                self._post(failure, state="failed" if failure else "stopped")

        if self._serving:
            self._serving[0].worker.stop()
        within(1.0, say_so)
        if self._serving:
            self._serving[1].hand_back(cause, _HAND_BACK_SECONDS)
        if self._updater:
            within(1.0, self._updater.close)
        event("worker_stopped", f"Worker {self._info.name} has stopped.", worker=self._info.name)
        exit_now(status if failure else 0)
