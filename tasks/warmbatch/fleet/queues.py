"""The Celery side: the tasks' names, the application's settings, and a consumer that takes one message at a time."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import Celery
from kombu.transport import redis as redis_transport

from warmbatch.errors import safe_message
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.failover import PrimaryConnection, PrimaryTlsConnection

# A worker drops a task that it does not know, so names and arguments never change.
RUN_SHARD = "warmbatch.run_shard"  # (job_id, shard)
SUBMIT = "warmbatch.submit"


class _PrimaryChannel(redis_transport.Channel):  # type: ignore[misc]
    connection_class = PrimaryConnection
    connection_class_ssl = PrimaryTlsConnection


class PrimaryTransport(redis_transport.Transport):  # type: ignore[misc]
    """Kombu's transport for Redis, with connections that follow a failover."""

    Channel = _PrimaryChannel


def celery_app(broker: Broker, **transport: Any) -> Any:
    # These would override the settings below, and are meant for some other application.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    app = Celery("warmbatch", set_as_current=False, fixups=[])
    app.conf.update(
        broker.celery_settings(priority_steps=[0], **transport),
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_enable_prefetch_count_reduction=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    if not broker.has_sentinels:
        app.conf.broker_transport = f"{__name__}:{PrimaryTransport.__name__}"
    return app


def shard_app(broker: Broker) -> Any:
    # Leases recover a dead worker's shards, so Celery is to keep no copy of a message and never deliver it again.
    return celery_app(broker, ack_emulation=False)


class CeleryConsumer:
    """A Celery worker on a thread. It fetches no message while its task runs, so the task sets the pace."""

    def __init__(self, app: Any, queue: str, name: str, task: Callable[..., None], stalled_seconds: float) -> None:
        self._app = app
        self._queue = queue
        self._stalled_seconds = stalled_seconds
        self._busy = False
        self._ignoring_since: float | None = None

        def run(request: Any, /, *arguments: Any, **keywords: Any) -> None:
            self._busy = True
            self._ignoring_since = None
            try:
                task(request.request.id, *arguments, **keywords)
            finally:
                self._busy = False

        app.task(name=name, bind=True, acks_late=True, shared=False)(run)

    def start(self) -> None:
        threading.Thread(target=self._consume, name="consumer", daemon=True).start()

    def check_queue(self, client: Any) -> None:
        """Note whether messages wait while this consumer is idle. Call it regularly.

        Redis hands a message to an idle consumer at once, so one that stays in the queue means a lost connection.
        """
        since = self._ignoring_since
        self._ignoring_since = None  # It stays so if Redis fails, because an outage is not this consumer's fault.
        if client.llen(self._queue) and not self._busy:
            self._ignoring_since = since or time.monotonic()

    @property
    def is_stalled(self) -> bool:
        since = self._ignoring_since
        return since is not None and time.monotonic() - since > self._stalled_seconds

    def _consume(self) -> None:
        self._app.set_current()  # Celery looks tasks up in the thread's current application.
        quiet = {"without_mingle": True, "without_gossip": True, "without_heartbeat": True}
        while True:
            try:
                # This is Celery's plain loop, because its event loop can stop polling for good after a reconnection.
                settings = {"pool": "solo", "concurrency": 1, "use_eventloop": False, **quiet}
                self._app.WorkController(queues=[self._queue], **settings).start()
            except Exception as error:
                log_warning("consumer_failed", f"Celery's consumer stopped: {safe_message(error)} Starting it again.")
            time.sleep(1)
