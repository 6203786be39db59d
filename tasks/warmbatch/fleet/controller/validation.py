"""Reads the input of a job that came through the API. It either becomes shards, or fails the job."""

import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from warmbatch.errors import BadInput, CorruptRecord, StoreError, safe_message
from warmbatch.fleet.controller.active_jobs import ActiveJob
from warmbatch.fleet.controller.background_tasks import BackgroundTasks
from warmbatch.fleet.events import raise_if_outage
from warmbatch.fleet.queued_rows import QueuedRows
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.formats.row import Row
from warmbatch.jobs import flags, stop_conditions
from warmbatch.jobs.create.idempotency import confirm_job
from warmbatch.jobs.create.pending_input import PendingInput, shard_pending_input
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused, WarmbatchError

# These limits leave threads, memory and disk for other jobs and other teams.
_AT_ONCE = 4
_AT_ONCE_FOR_A_TEAM = 2
_MAX_CONTROLLERS = 5  # An input fails once this many controllers have died while reading it.
_READ_FLAGS_SECONDS = 2.0


class _Stopped(Exception):
    """The job was cancelled or deleted, or has expired."""


class Validations:
    def __init__(self, store: Store, cache: StateCache, background: BackgroundTasks) -> None:
        self._store = store
        self._cache = cache
        self._background = background
        self._queued_rows = QueuedRows()
        self._controller_token = secrets.token_hex(4)

    def start(self, jobs: list[ActiveJob], busy: set[str]) -> None:
        """Start on as many pending inputs as the limits allow, the oldest first."""
        pending = [
            (active, active.job, active.pending_input)
            for active in reversed(jobs)
            if active.job and active.pending_input
        ]
        busy_teams = [job.options.team for _, job, _ in pending if job.id in busy]
        for active, job, pending_input in pending:
            has_room = len(busy_teams) < _AT_ONCE and busy_teams.count(job.options.team) < _AT_ONCE_FOR_A_TEAM
            if has_room and job.id not in busy and flags.takes_results(active.flags) and not active.is_set_aside:
                busy_teams.append(job.options.team)
                self._background.start(job.id, partial(self._validate, job, pending_input))

    def _validate(self, job: JobRecord, pending: PendingInput) -> None:
        store = self._store
        if records.exists(store, keys.manifest(job.id)) or not self._is_wanted(job):
            return
        try:
            # An input that kills its reader must not kill controllers for ever.
            store.create(keys.sharding_attempts(job.id) + self._controller_token, [])
            if len(list(store.list(keys.sharding_attempts(job.id)))) > _MAX_CONTROLLERS:
                raise Refused(f"{_MAX_CONTROLLERS} controllers ended while reading the input; check their memory.")
            shard_pending_input(store, job, pending, partial(self._checked_rows, job, pending))
        except _Stopped:
            pass
        except Exception as error:
            raise_if_outage(error)
            if isinstance(error, StoreError) and not isinstance(error, CorruptRecord):
                raise
            if isinstance(error, BadInput):
                stop_reason = flags.StopReason("failed", safe_message(error), code=error.code, line=error.line)
            else:
                stop_reason = flags.StopReason("failed", safe_message(error), code="invalid_input")
            flags.request_stop(store, job.id, stop_reason)
        with suppress(WarmbatchError):  # It has ended, or was deleted meanwhile and is now purged.
            confirm_job(store, job)

    def _checked_rows(self, job: JobRecord, pending: PendingInput, rows: Iterator[Row]) -> Iterator[Row]:
        """Pass the rows on while the job is wanted, and check at their end that the team has room for them."""
        count = 0
        read_flags_at = time.monotonic() + _READ_FLAGS_SECONDS
        for row in rows:
            count += 1
            if time.monotonic() > read_flags_at:
                read_flags_at = time.monotonic() + _READ_FLAGS_SECONDS
                if not self._is_wanted(job):
                    raise _Stopped
            yield row
        room = pending.most_rows - self._queued_rows.of_team(
            self._store, self._cache, job.options.team, except_job=job.id
        )
        if count > room:
            message = f"The team's queue has room for {max(0, room):,} rows, and the input has more; split it, or wait."
            raise BadInput(message, "too_many_tasks")

    def _is_wanted(self, job: JobRecord) -> bool:
        takes_results = flags.takes_results(flags.of_job(self._store, job.id))
        return takes_results and not stop_conditions.past_deadline(job, self._cache.now())
