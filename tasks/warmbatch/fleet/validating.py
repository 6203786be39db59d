"""The controller's chore for a job that came through the API: its input becomes shards, or a verdict."""

from contextlib import suppress

from warmbatch.errors import BadInput
from warmbatch.fleet.events import raise_if_passing, safe_message
from warmbatch.jobs import marks, records
from warmbatch.jobs.records import Job
from warmbatch.jobs.submission import confirm_job
from warmbatch.jobs.tickets import Ticket, cut_ticket
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import StoreError, WarmbatchError


def validate(store: Store, job: Job, ticket: Ticket) -> None:
    if records.exists(store, keys.manifest(job.id)) or not marks.takes_results(marks.of_job(store, job.id)):
        return
    try:
        cut_ticket(store, job, ticket)
    except Exception as error:
        raise_if_passing(error)
        code, line = (error.code, error.line) if isinstance(error, BadInput) else ("invalid_input", None)
        code = "server_error" if isinstance(error, StoreError) else code
        marks.pronounce(store, job.id, marks.Verdict("failed", safe_message(error), code, line))
    with suppress(WarmbatchError):  # It has ended, or was deleted meanwhile and is now swept.
        confirm_job(store, job)
