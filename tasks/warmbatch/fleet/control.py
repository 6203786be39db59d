"""Pausing, resuming, cancelling and deleting. Each takes effect in the store, with or without Redis."""

from contextlib import suppress
from functools import partial

from redis import RedisError

from warmbatch.errors import CorruptRecord
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.redis.queued_rows import QueuedRows
from warmbatch.fleet.status import read_status
from warmbatch.fleet.webhooks.outbox import announce_job
from warmbatch.jobs import flags
from warmbatch.jobs.deletion import delete_job, purge_if_deleted, retries_of
from warmbatch.jobs.finalize import finalize
from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import JobRecord, read_job
from warmbatch.jobs.usage import record_usage
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def set_paused(connection: Connection, job: JobRecord, paused: bool) -> None:
    store = connection.store
    if not _is_active(store, job) or flags.STOP_REASON in flags.of_job(store, job.id):
        raise Refused(f"Job {job.id} has ended; `retry` runs the rows that it lacks.")
    if paused:
        flags.put(store, job.id, flags.PAUSED)
    else:
        flags.remove(store, job.id, flags.PAUSED)
    connection.announce(job.id, stop=paused)
    purge_if_deleted(store, job.id)


def cancel(connection: Connection, job: JobRecord) -> None:
    store = connection.store
    if _is_active(store, job):
        flags.request_stop(store, job.id, flags.StopReason("cancelled", at=connection.now()))
        connection.announce(job.id, stop=True)
        _leave_queue(connection, job)
        if not job.options.output and not job.output_seconds:  # Else the controller writes the output first.
            finalize(store, job, connection.now(), announce=partial(announce_job, store, job))
            _forget(connection, job.id)


def delete(connection: Connection, job_id: str, with_retries: bool) -> None:
    if purge_if_deleted(connection.store, job_id):  # An earlier call may have been cut short.
        return
    retries = retries_of(connection.store, job_id)
    if retries and not with_retries:
        raise Refused(
            f"The results of {', '.join(retries)} include those of job {job_id}, which it "
            f"retried; delete that first, or add {option_name('with_retries')}."
        )
    for retry in retries:
        delete(connection, retry, with_retries)
    with suppress(CorruptRecord, Refused):
        if flags.OPEN in flags.of_job(connection.store, job_id):  # Usage is recorded at the end, which never comes.
            job = read_job(connection.store, job_id)
            record_usage(connection.store, job, read_status(connection.store, connection.cache, job), connection.now())
            _leave_queue(connection, job)
    delete_job(connection.store, job_id, connection.now())
    _forget(connection, job_id)


def _is_active(store: Store, job: JobRecord) -> bool:
    if flags.OPEN in flags.of_job(store, job.id):
        return not final_status(store, job)
    if not final_status(store, job):
        raise Refused(f"Job {job.id} belongs to a `warmbatch run` command; stop that, or run it again.")
    return False


def _leave_queue(connection: Connection, job: JobRecord) -> None:
    with suppress(RedisError):
        if cache := connection.cache:
            QueuedRows(cache).update({(job.options.team, job.id): 0})


def _forget(connection: Connection, job_id: str) -> None:
    with suppress(RedisError):
        if cache := connection.cache:
            cache.request_refresh(job_id)
            cache.forget(job_id)
