"""Reads the input of a job that came through the API. It either becomes shards, or fails the job."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from warmbatch.errors import BadInput, CorruptRecord, StoreError, safe_message
from warmbatch.fleet.events import raise_if_outage
from warmbatch.fleet.redis.queued_rows import QueuedRows
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.formats.row import Row
from warmbatch.jobs import flags
from warmbatch.jobs.create.idempotency import confirm_job
from warmbatch.jobs.create.pending_input import PendingInput, shard_pending_input
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.records import find_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import WarmbatchError
from warmbatch_worker.record import Record


class ValidateInput(Record, frozen=True, tag="validate"):
    id: str  # The job's.
    team: str

    @property
    def owner(self) -> str:
        return self.team

    def run(self, store: Store, cache: StateCache) -> None:
        job = find_job(store, self.id)
        pending = records.read(store, keys.pending_input(self.id), PendingInput)
        if not job or not pending or records.exists(store, keys.manifest(job.id)) or not self._is_open(store):
            return
        try:
            shard_pending_input(store, job, pending, partial(self._within_queue_limit, cache, pending))
        except Exception as error:
            raise_if_outage(error)
            if isinstance(error, StoreError) and not isinstance(error, CorruptRecord):
                raise
            if isinstance(error, BadInput):
                self.fail(store, cache, safe_message(error), code=error.code, line=error.line)
            else:
                self.fail(store, cache, safe_message(error))
        with suppress(WarmbatchError):  # It has ended, or was deleted meanwhile and is now purged.
            confirm_job(store, job)

    def fail(
        self, store: Store, cache: StateCache, reason: str, *, code: str = "invalid_input", line: int | None = None
    ) -> None:
        if self._is_open(store) and not records.exists(store, keys.manifest(self.id)):
            flags.request_stop(store, self.id, flags.StopReason("failed", reason, code=code, line=line))

    def clear_up(self, store: Store, cache: StateCache) -> None:
        """Remove what the task may have written after its job was deleted."""
        purge_if_deleted(store, self.id)

    def _is_open(self, store: Store) -> bool:
        return flags.takes_results(flags.of_job(store, self.id))

    def _within_queue_limit(self, cache: StateCache, pending: PendingInput, rows: Iterator[Row]) -> Iterator[Row]:
        """Pass the rows on, and at their end reserve room for them in the team's queue."""
        count = 0
        for row in rows:
            count += 1
            yield row
        has_room, queued = QueuedRows(cache).reserve(self.team, self.id, count, limit=pending.most_rows)
        if not has_room:
            room = max(0, pending.most_rows - queued)
            message = f"The team's queue has room for {room:,} rows, and the input has more; split it, or wait."
            raise BadInput(message, "too_many_tasks")
