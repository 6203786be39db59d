"""Takes a recipe's run on to its next job, or to its end."""

from warmbatch.errors import safe_message
from warmbatch.fleet.events import log_event, log_warning, raise_if_outage
from warmbatch.fleet.recipes import end_run_early
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.fleet.webhooks.outbox import announce_run
from warmbatch.jobs import flags
from warmbatch.jobs.create.idempotency import confirm_job
from warmbatch.recipes.runs.deletion import delete_expired, delete_run
from warmbatch.recipes.state.lookup import find_run
from warmbatch.recipes.state.records import QueuedRun, Run
from warmbatch.recipes.state.step_jobs import WaitingForJob
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record


class AdvanceRun(Record, frozen=True, tag="advance"):
    id: str  # The run's.
    recipe: str

    @property
    def owner(self) -> str:
        return f"recipe {self.recipe}"  # No team can have this name.

    def run(self, store: Store, cache: StateCache) -> None:
        run = find_run(store, self.id)
        queued = records.read(store, self._queue_key, QueuedRun)
        if not run or not queued:
            store.delete(self._queue_key)
            return
        try:
            self._advance(store, cache, run, queued)
        except Exception as error:
            raise_if_outage(error)
            self.fail(store, cache, safe_message(error))
        self._delete_again(store, cache, run)

    def fail(self, store: Store, cache: StateCache, reason: str) -> None:
        if records.exists(store, self._queue_key) and (run := find_run(store, self.id)):
            end_run_early(store, run, "failed", reason, cache.now())
            log_warning("run_failed", f"Run {run.id} of {run.name} failed; `recipe status` says why.", run=run.id)

    def clear_up(self, store: Store, cache: StateCache) -> None:
        """Remove what the task may have written after its run was deleted."""
        if records.exists(store, keys.tombstone(self.id)):
            store.delete_all(keys.dataset(self.recipe, self.id))
            store.delete_all(keys.RunKeys(self.id).folder)

    @property
    def _queue_key(self) -> str:
        return keys.active_run(self.recipe, self.id)

    def _delete_again(self, store: Store, cache: StateCache, run: Run) -> None:
        if records.exists(store, keys.tombstone(run.id)):  # It was deleted meanwhile.
            delete_run(store, run, cache.now())

    def _advance(self, store: Store, cache: StateCache, run: Run, queued: QueuedRun) -> None:
        from warmbatch.recipes.definition.pipeline import pipeline_of
        from warmbatch.recipes.runs.dataset import publish
        from warmbatch.recipes.runs.runner import advance  # Arrow and NumPy are slow to import.

        try:
            end = advance(store, run, pipeline_of(run))
        except WaitingForJob as waiting:
            confirm_job(store, waiting.job)
            if not records.exists(store, self._queue_key):
                flags.request_stop(store, waiting.job.id, flags.StopReason("cancelled"))
            cache.request_refresh(waiting.job.id)
            cache.post_awaited_job(run.id, waiting.job.id)
            return
        if not records.exists(store, self._queue_key):  # It was cancelled meanwhile.
            return
        if records.exists(store, run.keys.published):  # Whoever did that may have died before clearing up.
            store.delete_all(run.keys.work)
        else:
            publish(store, run, queued.output)
        delete_expired(store, run, cache.now())
        announce_run(store, run, end.state, end.ended_at)
        store.delete(self._queue_key)
        log_event("run_ended", f"Run {run.id} of {run.name} is published ({end.state}).", run=run.id, state=end.state)
