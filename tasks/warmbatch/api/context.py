"""What a route works with: the fleet as one team sees it. Only here do a request's ids become keys."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from warmbatch.api.auth import Team
from warmbatch.api.errors import ApiError, not_found
from warmbatch.api.limits import StorageQuota
from warmbatch.concurrency import in_parallel
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.redis.queued_rows import QueuedRows
from warmbatch.fleet.status import read_status
from warmbatch.isolated.pool import ProcessPool
from warmbatch.jobs.formats.batch_files import file_results
from warmbatch.jobs.options import MediaOptions
from warmbatch.jobs.progress.status import Status, final_status
from warmbatch.jobs.records import JobRecord, find_job
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch.teams.uploaded_files import TeamFile, find_file
from warmbatch_worker.errors import Refused, WarmbatchError

Item = TypeVar("Item")

BATCH_PREFIX = "batch_"
FILE_PREFIX = "file-"
UPLOAD_PREFIX = "upload_"
PART_PREFIX = "part_"
_HEAVY_AT_ONCE = 4
_CHECKS_AT_ONCE = 2  # For each team.
_CHECK_SECONDS = 20.0


def bare_id(prefix: str, id: str, param: str | None = None) -> str:
    """Return the id without its prefix. The prefix may be missing already, as it is from the command line's ids."""
    ending = "(?:-output|-error)?" if prefix == FILE_PREFIX else ""
    if not (match := re.fullmatch(f"(?:{prefix})?({records.ID}{ending})", id)):
        raise not_found(prefix[:-1], id, param)
    return match[1]


def read_page(ids: Iterator[str], read: Callable[[str], Item | None], limit: int) -> tuple[list[Item], bool]:
    """Return one page of items, and whether more follow. An id for which `read` returns None is skipped."""
    found: list[Item] = []
    while some := list(islice(ids, limit + 1 - len(found))):
        found += filter(None, in_parallel(read, some))
    return found[:limit], len(found) > limit


@dataclass(frozen=True)
class Service:
    """What all requests to one server share."""

    connection: Connection
    models: dict[str, str]  # It maps each name that a request may use to the model that workers serve.
    max_file_bytes: int
    adapters: frozenset[str] = frozenset()  # These are the names that mean an adapter of their model.
    media: MediaOptions = field(default_factory=MediaOptions)  # Where every team's images may come from.
    checkers: ProcessPool = field(default_factory=lambda: ProcessPool(memory_bytes=2**30, seconds=_CHECK_SECONDS))
    checks_by_team: dict[str, threading.Semaphore] = field(default_factory=dict)
    heavy: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_HEAVY_AT_ONCE))

    def names_of(self, model: str) -> tuple[str, ...]:
        """Return the served model's own name and its aliases."""
        return tuple(name for name, served in self.models.items() if served == model and name not in self.adapters)


@dataclass(frozen=True)
class RequestContext:
    service: Service
    team: Team
    arrived: float = field(default_factory=time.monotonic)

    @property
    def connection(self) -> Connection:
        return self.service.connection

    @property
    def store(self) -> Store:
        return self.connection.store

    def find_job(self, job_id: str) -> JobRecord | None:
        job = find_job(self.store, job_id)
        return job if job and job.options.team == self.team.name else None

    def job(self, id: str, param: str | None = None) -> JobRecord:
        if not (job := self.find_job(bare_id(BATCH_PREFIX, id, param))):
            raise not_found("batch", id, param)
        return job

    def status(self, job: JobRecord) -> Status:
        return read_status(self.store, self.connection.cache, job, with_details=self.team.is_default)

    def queued_rows(self) -> int:
        with self.connection.submitting() as (_, cache):
            return QueuedRows(cache).of_team(self.team.name)

    @property
    def storage(self) -> StorageQuota:
        return StorageQuota(self.connection, self.team)

    def call_isolated(self, function: Callable[[], Item]) -> Item:
        """Call a function on what a user wrote, in a process of its own and under limits."""
        slots = self.service.checks_by_team.setdefault(self.team.name, threading.Semaphore(_CHECKS_AT_ONCE))
        if not slots.acquire(timeout=2):
            raise ApiError(503, "The server is busy with your team's other schemas; try again shortly.", code="busy")
        try:
            return self.service.checkers.call(function)
        except Refused:
            raise
        except WarmbatchError:
            raise ApiError(400, "The constraint takes too much time or memory to check; simplify it.") from None
        finally:
            slots.release()

    @contextmanager
    def heavy_work(self) -> Iterator[None]:
        """Limit the requests that read a whole job at a time, so that threads and disk are left for the others."""
        if not self.service.heavy.acquire(timeout=2):
            raise ApiError(503, "The server is busy with other jobs' results; try again shortly.", code="busy")
        try:
            yield
        finally:
            self.service.heavy.release()

    def file(self, id: str, param: str | None = None) -> TeamFile:
        file_id = bare_id(FILE_PREFIX, id, param)
        now = self.connection.now()
        job_id, _, kind = file_id.partition("-")
        # The result files of a job from the command line are written when they are first wanted.
        job = (
            self.find_job(job_id)
            if kind and not records.exists(self.store, keys.result_files_written(job_id))
            else None
        )
        if job and (end := final_status(self.store, job)) and end.rows.total:
            with self.heavy_work():
                file_results(self.store, job, now)
        if not (file := find_file(self.store, self.team.name, file_id, now)):
            raise not_found("file", id, param)
        return file

    def model(self, name: str, status: int = 400) -> str:
        """Return the served model that a request means by this name."""
        if name not in self.service.models:
            message = f"The model {name[:200]!r} is not served here; use one of {', '.join(self.service.models)}."
            raise ApiError(status, message, "model", "model_not_found")
        return self.service.models[name]


async def _request_context(request: Request) -> RequestContext:
    known = {each.alias for each in request.scope["route"].dependant.query_params}
    if unknown := min(request.query_params.keys() - known, default="")[:100]:
        raise ApiError(
            400, f"`{unknown}` is not supported; this route takes {', '.join(sorted(known)) or 'none'}.", unknown
        )
    return RequestContext(request.app.state.service, request.state.team)


Context = Annotated[RequestContext, Depends(_request_context)]
