"""Hands a recipe's run to the fleet, and takes it back."""

from contextlib import suppress
from typing import Literal

from redis import RedisError

from warmbatch.fleet import control
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.webhooks.outbox import announce_run
from warmbatch.jobs import flags
from warmbatch.recipes.state.lookup import failure_log
from warmbatch.recipes.state.records import QueuedRun, Run, RunFailure
from warmbatch.recipes.state.step_jobs import jobs_of
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused


def queue_run(store: Store, cache: StateCache, run: Run, output: str | None) -> None:
    """Hand the run to the controller. A run that has failed goes on from where it stopped."""
    if records.exists(store, run.keys.published):
        return
    queued = records.create_if_absent(store, keys.active_run(run.name, run.id), QueuedRun(output))
    if output not in (None, queued.output):
        raise Refused(
            f"Run {run.id} is under way for {queued.output or 'the store'}; `recipe results` can copy it later."
        )
    with suppress(RedisError):
        cache.request_refresh()


def cancel_run(connection: Connection, run: Run) -> None:
    store = connection.store
    if records.exists(store, keys.active_run(run.name, run.id)):
        end_run_early(store, run, "cancelled", "It was cancelled.", connection.now())
        connection.announce(run.id, stop=False)
    for job in jobs_of(store, run):
        if flags.OPEN in flags.of_job(store, job.id):
            control.cancel(connection, job)


def end_run_early(store: Store, run: Run, state: Literal["failed", "cancelled"], error: str, now: float) -> None:
    log = failure_log(store, run)
    log.try_append(log.next_number(), RunFailure(state, error, now))  # If two end it at once, one reason is enough.
    if stored := log.tail().last:
        announce_run(store, run, stored.state, stored.at)
    store.delete(keys.active_run(run.name, run.id))
