"""Finds a team's jobs by state, label and model. The store has no index, so one request reads only so many jobs."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, get_args

from msgspec import Struct

from warmbatch.api.context import BATCH_PREFIX, RequestContext, bare_id
from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.jobs.progress.status import State, Status, final_status
from warmbatch.jobs.records import FinalState, JobRecord
from warmbatch.storage import keys, records
from warmbatch_worker.errors import Refused

SEARCHED_AT_ONCE = 500

SearchedState = Literal[State, "paused"]


class Jobs(Struct):
    data: list[Status]
    has_more: bool  # With a filter, this says that jobs are left to search, of which none may match.
    last_id: str | None  # The last job that was looked at. Give it as `after` to go on.
    searched: int  # How many jobs were looked at.

    @classmethod
    def of(cls, statuses: list[Status], has_more: bool) -> "Jobs":
        return cls(statuses, has_more, last_id=statuses[-1].job if statuses else None, searched=len(statuses))


@dataclass(frozen=True, kw_only=True)
class JobFilter:
    state: SearchedState | None
    label: str  # Either a whole NAME=VALUE, or a part of any name or value.
    model: str  # A part of the model's name.

    def matches_record(self, job: JobRecord) -> bool:
        return self.model.casefold() in job.model.casefold() and self._matches_labels(job.options.labels)

    def matches_status(self, status: Status) -> bool:
        """A job that completed without one row that succeeded counts as failed too."""
        if self.state == "paused":
            return status.paused and status.state in ("validating", "in_progress")
        if self.state == "failed" and status.state == "completed":
            return status.rows.failed > 0 and not status.rows.succeeded
        return self.state in (None, status.state)

    def _matches_labels(self, labels: dict[str, str]) -> bool:
        pairs = [f"{name}={value}" for name, value in labels.items()]
        if "=" in self.label:
            return self.label in pairs
        return not self.label or any(self.label.casefold() in pair.casefold() for pair in pairs)


def search_jobs(context: RequestContext, wanted: JobFilter, after: str | None, limit: int) -> Jobs:
    """Return the matches among the team's next jobs, newest first. A label that is a job's id finds that job."""
    named = re.fullmatch(f"(?:{BATCH_PREFIX})?({records.ID})", wanted.label)
    if named and (job := context.find_job(named[1])):
        return Jobs.of([context.status(job)], has_more=False)

    last = bare_id(BATCH_PREFIX, after, "after") if after else ""
    names = context.store.names(keys.team_jobs(context.team.name), last, SEARCHED_AT_ONCE + 1)
    ids = list(islice(names, SEARCHED_AT_ONCE + 1))
    found = []
    searched = 0
    for status in in_parallel(lambda job_id: _status_if_wanted(context, wanted, job_id), ids[:SEARCHED_AT_ONCE]):
        searched += 1
        if status:
            found.append(status)
        if len(found) == limit:
            break
    return Jobs(found, has_more=searched < len(ids), last_id=ids[searched - 1] if ids else None, searched=searched)


def _status_if_wanted(context: RequestContext, wanted: JobFilter, job_id: str) -> Status | None:
    with suppress(CorruptRecord, Refused):
        if (job := context.find_job(job_id)) and wanted.matches_record(job):
            # The status of a job that has not ended takes many more requests, so it is read only if it could match.
            status = final_status(context.store, job) if wanted.state in get_args(FinalState) else context.status(job)
            if status and wanted.matches_status(status):
                return status
    return None
