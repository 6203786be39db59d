"""Finds the recipes' runs that can go on, since they wait for no job."""

from collections.abc import Container

from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.user_work.recipe_run import AdvanceRun
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store


def runs_to_advance(store: Store, cache: StateCache, active_jobs: Container[str]) -> list[AdvanceRun]:
    """A recipe's runs go one at a time, so that each knows the rows of those before it."""
    queued: dict[str, list[str]] = {}
    for key in store.list(keys.ACTIVE_RUNS):
        name, _, run_id = key.removeprefix(keys.ACTIVE_RUNS).partition("/")
        queued.setdefault(name, []).append(run_id)
    tasks = []
    for name, run_ids in queued.items():
        begun = (each for each in run_ids if records.exists(store, keys.RunKeys(each).baseline))
        run_id = next(begun, run_ids[-1]) if len(run_ids) > 1 else run_ids[0]
        if cache.awaited_job(run_id) not in active_jobs:
            tasks.append(AdvanceRun(run_id, name))
    return tasks
