"""A job that came through the API has a ticket, from which a controller checks and cuts its input."""

from collections.abc import Iterator
from typing import Any

from warmbatch.errors import BadInput
from warmbatch.formats.batch_input import Rules
from warmbatch.formats.row import Row
from warmbatch.jobs.inputs import Files, open_input
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.jobs.records import Job
from warmbatch.jobs.team_files import Copy, TeamFile, read_pieces
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.record import Record

_MOST_TRIES = 5


class Ticket(Record, frozen=True):
    """Written once the job holds its idempotency key, so that a create that was cut short runs nothing."""

    files: list[TeamFile]
    options: dict[str, Any]
    rules: Rules
    least_rows: int
    most_rows: int  # The room in its team's queue.


def cut_ticket(store: Store, job: Job, ticket: Ticket) -> None:
    # An input that kills its reader must not kill controllers for ever.
    if (tries := len(list(store.list(keys.cuts(job.id))))) >= _MOST_TRIES:
        raise Refused(f"Reading the input was cut short {tries} times; check the controller's memory, or split it.")
    store.create(keys.entry(keys.cuts(job.id), tries), [])
    enough = min(ticket.options.get("limit") or ticket.most_rows + 1, ticket.most_rows + 1)
    options = check_options(InputOptions, ticket.options | {"limit": enough})
    files = Files((file.name, Copy(file.name, read_pieces(store, file))) for file in ticket.files)

    def within_limit(rows: Iterator[Row]) -> Iterator[Row]:
        for count, row in enumerate(rows):
            if count == ticket.most_rows:
                message = f"The team's queue has room for {count:,} rows, and the input has more; split it, or wait."
                raise BadInput(message, "too_many_tasks")
            yield row

    with open_input(files, options, job.model, ticket.rules) as source:
        if not job.model:
            raise BadInput(f"The first rows of {source.name} name no model; give them one.", "model_not_found")
        source.cut(store, job, within_limit)
