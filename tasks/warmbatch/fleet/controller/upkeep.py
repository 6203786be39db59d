"""Removes what is past its time: jobs, files, and the records that outlive them."""

import time
from functools import partial

from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.webhooks.outbox import drop_unclaimed_events
from warmbatch.jobs import deletion, usage
from warmbatch.jobs.create.idempotency import KeySweeper
from warmbatch.storage import keys
from warmbatch.storage.store.base import Store
from warmbatch.teams import uploaded_files


class Upkeep:
    def __init__(self, store: Store, background: BackgroundTasks, sweep_seconds: float) -> None:
        self._store = store
        self._background = background
        self._sweep_seconds = sweep_seconds
        self._sweep_at = time.monotonic() + sweep_seconds
        self._key_sweeper = KeySweeper(store)

    def start_what_is_due(self, files_in_use: set[str], now: float) -> None:
        store = self._store
        for key, job_id in deletion.due_deletions(store, now):
            self._background.start(job_id, partial(deletion.delete_due_job, store, key, job_id, now))
        for key, team, file_id in uploaded_files.due_expiries(store, now):
            if file_id not in files_in_use:
                work = partial(uploaded_files.carry_out_expiry, store, key, team, file_id, now)
                self._background.start(f"file:{file_id}", work)
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + self._sweep_seconds
            self._background.start("sweep", partial(self._sweep, now))

    def _sweep(self, now: float) -> None:
        deletion.remove_old_tombstones(self._store, now)
        drop_unclaimed_events(self._store, now)
        self._key_sweeper.sweep_some()
        for team in self._store.folders(keys.TEAMS):
            usage.close_days(self._store, team, now)
