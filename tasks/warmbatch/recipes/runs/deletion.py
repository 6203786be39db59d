"""Removes runs: on request, and when their retention is over."""

from warmbatch.jobs.deletion import delete_job
from warmbatch.recipes.state.records import Run, find_run, latest_complete, run_ids
from warmbatch.recipes.state.status import standing
from warmbatch.recipes.state.step_jobs import jobs_of
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store


def delete_run(store: Store, run: Run, now: float) -> None:
    """A dataset that was written outside the store stays."""
    store.create(keys.tombstone(run.id), [])
    store.delete(run.keys.published)  # First, so that no reader and no new run is sent to it.
    store.delete(keys.active_run(run.name, run.id))
    for job in jobs_of(store, run):
        delete_job(store, job.id, now)
    store.delete_all(keys.dataset(run.name, run.id))
    store.delete_all(run.keys.folder)
    store.delete(keys.runs_of(run.name) + run.id)


def delete_expired(store: Store, newest: Run, now: float) -> None:
    """The recipe's runs whose retention is over, but never the one just published nor the latest complete one."""
    kept = {each.id for each in (newest, latest_complete(store, newest.name)) if each}
    for run_id in list(run_ids(store, newest.name)):
        if run_id not in kept and (run := find_run(store, run_id)) and run.terms.retention:
            ended_at = standing(store, run)[2]
            if ended_at and ended_at + run.terms.retention < now:
                delete_run(store, run, now)
