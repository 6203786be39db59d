"""Removes runs: on request, and when their retention is over."""

from warmbatch.jobs.deletion import delete_job, leave_tombstone
from warmbatch.recipes.state.lookup import find_runs, latest_complete, run_ids
from warmbatch.recipes.state.records import Run
from warmbatch.recipes.state.status import read_run_state
from warmbatch.recipes.state.step_jobs import jobs_of
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store


def delete_run(store: Store, run: Run, now: float) -> None:
    """Remove the run and its jobs. A dataset that was written outside the store stays."""
    leave_tombstone(store, run.id, now)
    store.delete(run.keys.published)  # This goes first, so that no reader and no new run is sent to the dataset.
    store.delete(keys.active_run(run.name, run.id))
    for job in jobs_of(store, run):
        delete_job(store, job.id, now)
    store.delete_all(keys.dataset(run.name, run.id))
    store.delete_all(run.keys.folder)
    store.delete(keys.runs_of(run.name) + run.id)


def delete_expired(store: Store, just_published: Run, now: float) -> None:
    """Delete the recipe's runs whose retention is over, except this one and the latest complete one."""
    kept = {just_published.id}
    if complete := latest_complete(store, just_published.name):
        kept.add(complete.id)
    others = [run_id for run_id in run_ids(store, just_published.name) if run_id not in kept]
    for run in find_runs(store, others):
        if run.options.retention:
            ended_at = read_run_state(store, run).ended_at
            if ended_at and ended_at + run.options.retention < now:
                delete_run(store, run, now)
