"""The controller's chore for a job that came through the API: its input becomes shards, or a verdict."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from warmbatch.errors import BadInput, safe_message
from warmbatch.fleet.controller.active_jobs import ActiveJob
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.events import raise_if_passing
from warmbatch.fleet.queued_rows import QueuedRows
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.formats.row import Row
from warmbatch.jobs import flags, stop_conditions
from warmbatch.jobs.create.idempotency import confirm_job
from warmbatch.jobs.create.pending_input import PendingInput, shard_pending_input
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import CorruptRecord, Refused, StoreError, WarmbatchError

_AT_ONCE, _FOR_ONE_TEAM = 4, 2  # So that chores, memory and disk are left for the others.
_MOST_CONTROLLERS = 5
_LOOK_SECONDS = 2.0


class _Stopped(Exception):
    """The job was cancelled or deleted, or has expired."""


class Validations:
    def __init__(self, store: Store, board: StateCache, background: BackgroundTasks) -> None:
        self._store, self._board, self._background = store, board, background
        self._queued, self._token = QueuedRows(), secrets.token_hex(4)

    def start(self, jobs: list[ActiveJob], busy: set[str]) -> None:
        """The oldest first."""
        uncut = [(active, active.job, active.ticket) for active in reversed(jobs) if active.job and active.ticket]
        teams = [job.terms.team for _, job, _ in uncut if job.id in busy]
        for active, job, ticket in uncut:
            has_room = len(teams) < _AT_ONCE and teams.count(job.terms.team) < _FOR_ONE_TEAM
            if has_room and job.id not in busy and flags.takes_results(active.marks) and not active.is_set_aside:
                teams.append(job.terms.team)
                self._background.start(job.id, partial(self._validate, job, ticket))

    def _validate(self, job: JobRecord, ticket: PendingInput) -> None:
        store = self._store
        if records.exists(store, keys.manifest(job.id)) or not self._goes_on(job):
            return
        try:
            # An input that kills its reader must not kill controllers for ever.
            store.create(keys.cuts(job.id) + self._token, [])
            if len(list(store.list(keys.cuts(job.id)))) > _MOST_CONTROLLERS:
                raise Refused(f"{_MOST_CONTROLLERS} controllers ended while reading the input; check their memory.")
            shard_pending_input(store, job, ticket, partial(self._guarded, job, ticket))
        except _Stopped:
            pass
        except Exception as error:
            raise_if_passing(error)
            if isinstance(error, StoreError) and not isinstance(error, CorruptRecord):
                raise
            code, line = (error.code, error.line) if isinstance(error, BadInput) else ("invalid_input", None)
            flags.request_stop(store, job.id, flags.StopReason("failed", safe_message(error), code, line))
        with suppress(WarmbatchError):  # It has ended, or was deleted meanwhile and is now swept.
            confirm_job(store, job)

    def _guarded(self, job: JobRecord, ticket: PendingInput, rows: Iterator[Row]) -> Iterator[Row]:
        count, look_at = 0, time.monotonic() + _LOOK_SECONDS
        for row in rows:
            count += 1
            if time.monotonic() > look_at:
                look_at = time.monotonic() + _LOOK_SECONDS
                if not self._goes_on(job):
                    raise _Stopped
            yield row
        room = ticket.most_rows - self._queued.of_team(self._store, self._board, job.terms.team, but=job.id)
        if count > room:
            message = f"The team's queue has room for {max(0, room):,} rows, and the input has more; split it, or wait."
            raise BadInput(message, "too_many_tasks")

    def _goes_on(self, job: JobRecord) -> bool:
        is_wanted = flags.takes_results(flags.of_job(self._store, job.id))
        return is_wanted and not stop_conditions.past_deadline(job, self._board.now())
