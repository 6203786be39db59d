"""The Celery task by which other applications submit a job. It has no reply: they find the job under the task's id."""

import time
from functools import partial
from typing import Any

from kombu.exceptions import KombuError
from redis import RedisError

from warmbatch.errors import StoreError, safe_message
from warmbatch.fleet import queues
from warmbatch.fleet.events import log_event, log_warning, raise_if_outage
from warmbatch.fleet.options import SubmitOptions
from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.submission import submit
from warmbatch.fleet.timings import Timings
from warmbatch.fleet.user_work.sandbox import Sandbox
from warmbatch.isolated.pool import ProcessDied
from warmbatch.jobs import flags
from warmbatch.jobs.create.idempotency import add_key_for_job, open_job
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.options import MediaOptions, check_options
from warmbatch.jobs.records import JobRecord
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import as_keyword, option_name, spelling
from warmbatch_worker.startup_cache import digest_of

# A message comes again after this long if its controller has died or is still busy with it. Twice does no harm.
_REDELIVERY_SECONDS = 300
_POLL_SECONDS = 5.0


class CelerySubmissions:
    def __init__(self, store: Store, cache: StateCache, sandbox: Sandbox, timings: Timings) -> None:
        self._sandbox = sandbox
        self._store = store
        self._cache = cache
        self._maintain_at = 0.0
        # With the usual keys, we would redeliver the messages of other applications on this Redis too.
        unacked = {f"unacked{part}_key": redis_keys.SUBMISSIONS_UNACKED + part for part in ("", "_index", "_mutex")}
        timeouts = {"visibility_timeout": _REDELIVERY_SECONDS, "unacked_mutex_expire": 30}
        self._app = queues.celery_app(cache.broker, **unacked, **timeouts)
        self._consumer = queues.CeleryConsumer(
            self._app,
            queue=redis_keys.SUBMISSIONS,
            name=queues.SUBMIT,
            task=self._take,
            stalled_seconds=timings.stalled_consumer_seconds,
        )
        self._consumer.start()

    @property
    def is_stalled(self) -> bool:
        return self._consumer.is_stalled

    def maintain(self) -> None:
        """Check that the consumer takes messages, and redeliver those that a dead controller had taken."""
        if time.monotonic() < self._maintain_at:
            return
        self._maintain_at = time.monotonic() + _POLL_SECONDS
        self._consumer.check_queue(self._cache.redis)
        if self._cache.redis.exists(redis_keys.SUBMISSIONS_UNACKED):
            try:
                with self._app.connection_for_write() as connection:  # Celery's plain loop never gets round to this.
                    connection.channel().qos.restore_visible(interval=1)
            except (KombuError, OSError) as error:
                raise RedisError(str(error)) from error

    def _take(self, task_id: str, /, *arguments: Any, **keywords: Any) -> None:
        """Return only once the store has the job or its refusal, because the message is the only copy."""
        while True:
            try:
                add_key_for_job(self._store, task_id, self._submit_or_refuse(task_id, arguments, keywords).id)
                return
            except (RedisError, StoreError, ProcessDied) as error:
                log_warning("submission_delayed", f"A submission has to wait: {safe_message(error)}")
                time.sleep(_POLL_SECONDS)

    def _submit_or_refuse(self, task_id: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> JobRecord:
        try:
            job = self._sandbox.call(digest_of(task_id), partial(_submit, task_id, arguments, keywords))
            log_event("job_submitted", f"Job {job.id} came in through Celery.", job=job.id)
            return job
        except ProcessDied:
            raise
        except Exception as error:
            raise_if_outage(error)
            job = new_job(now=self._cache.now(), input_name=f"Celery task {task_id}", model="")
            flags.request_stop(self._store, job.id, flags.StopReason("failed", safe_message(error)))
            log_warning(
                "submission_refused", f"A Celery task was refused; the status of job {job.id} says why.", job=job.id
            )
            return open_job(self._store, job, None)


def _submit(
    task_id: str, arguments: tuple[Any, ...], keywords: dict[str, Any], store: Store, cache: StateCache
) -> JobRecord:
    with spelling(as_keyword, only=SubmitOptions.model_fields):
        return submit(store, cache, *_read_call(task_id, arguments, keywords))


def _read_call(task_id: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, SubmitOptions]:
    given = dict(keywords)
    inputs = list(arguments)
    if "input" in given:
        inputs.append(given.pop("input"))
    match inputs:
        # A local path is refused, because whoever can write to Redis must not get to read the controller's files.
        case [input] if isinstance(input, list) or (isinstance(input, str) and is_remote(input)):
            if name := next((name for name in MediaOptions.model_fields if given.get(name)), None):
                raise Refused(f"{queues.SUBMIT} takes no {option_name(name)}; give each image's bytes instead.")
            given["idempotency_key"] = given.get("idempotency_key") or task_id
            return input, check_options(SubmitOptions, given)
    raise Refused(f"{queues.SUBMIT} takes one input, an s3:// address or a list of rows, and options by keyword.")
