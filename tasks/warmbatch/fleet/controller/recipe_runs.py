"""Recipes on the fleet: the controller goes on with a run whenever the job that it waits for has ended."""

from functools import partial

from warmbatch.errors import safe_message
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.events import log_event, log_warning, raise_if_outage
from warmbatch.fleet.recipes import end_run_early
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs import flags
from warmbatch.jobs.create.idempotency import confirm_job
from warmbatch.recipes.runs.deletion import delete_expired, delete_run
from warmbatch.recipes.state.lookup import find_run
from warmbatch.recipes.state.records import QueuedRun, Run
from warmbatch.recipes.state.step_jobs import WaitingForJob
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store


class RecipeRuns:
    def __init__(self, store: Store, cache: StateCache, background: BackgroundTasks) -> None:
        self._store = store
        self._cache = cache
        self._background = background
        self._awaited: dict[str, str] = {}  # It maps each run to the job that it waits for.

    def reconcile(self, active_jobs: set[str]) -> None:
        """Advance each recipe's current run, unless it waits for a job that is still active.

        A recipe's runs go one at a time, so that each knows the rows of those before it.
        """
        waiting: dict[str, list[str]] = {}
        for key in self._store.list(keys.ACTIVE_RUNS):
            name, _, run_id = key.removeprefix(keys.ACTIVE_RUNS).partition("/")
            waiting.setdefault(name, []).append(run_id)
        for name, run_ids in waiting.items():
            begun = (each for each in run_ids if records.exists(self._store, keys.RunKeys(each).baseline))
            run_id = next(begun, run_ids[-1]) if len(run_ids) > 1 else run_ids[0]
            if self._awaited.get(run_id) not in active_jobs:
                self._background.start(run_id, partial(self._advance_or_fail, name, run_id))

    def _advance_or_fail(self, name: str, run_id: str) -> None:
        store = self._store
        queue_key = keys.active_run(name, run_id)
        self._awaited.pop(run_id, None)
        run = find_run(store, run_id)
        queued = records.read(store, queue_key, QueuedRun)
        if not run or not queued:
            store.delete(queue_key)
            return
        try:
            self._advance(run, queued)
        except Exception as error:
            raise_if_outage(error)
            if records.exists(store, queue_key):
                end_run_early(store, run, "failed", safe_message(error), self._cache.now())
                log_warning("run_failed", f"Run {run.id} of {name} failed; `recipe status` says why.", run=run.id)
        if records.exists(store, keys.tombstone(run.id)):  # It was deleted meanwhile.
            delete_run(store, run, self._cache.now())

    def _advance(self, run: Run, queued: QueuedRun) -> None:
        from warmbatch.recipes.definition.pipeline import pipeline_of
        from warmbatch.recipes.runs.dataset import publish
        from warmbatch.recipes.runs.runner import advance  # Arrow and NumPy are slow to import.

        store = self._store
        queue_key = keys.active_run(run.name, run.id)
        try:
            end = advance(store, run, pipeline_of(run))
        except WaitingForJob as waiting:
            confirm_job(store, waiting.job)
            self._awaited[run.id] = waiting.job.id
            if not records.exists(store, queue_key):
                flags.request_stop(store, waiting.job.id, flags.StopReason("cancelled"))
            return
        if not records.exists(store, queue_key):  # It was cancelled meanwhile.
            return
        if records.exists(store, run.keys.published):  # Whoever did that may have died before clearing up.
            store.delete_all(run.keys.work)
        else:
            publish(store, run, queued.output)
        delete_expired(store, run, self._cache.now())
        store.delete(queue_key)
        state = "short" if end.shortfall else "completed"
        log_event("run_ended", f"Run {run.id} of {run.name} is published ({state}).", run=run.id, state=state)
