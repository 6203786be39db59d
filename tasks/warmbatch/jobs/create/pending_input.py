"""A job that came through the API has a ticket, from which a controller checks and cuts its input."""

from collections.abc import Callable, Iterator
from typing import Any

from warmbatch.errors import BadInput
from warmbatch.formats.openai.reader import Expectations
from warmbatch.formats.row import Row
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.formats.base import InputFiles
from warmbatch.jobs.options import InputOptions, check_options
from warmbatch.jobs.records import JobRecord
from warmbatch.notes import collecting_notes
from warmbatch.storage.store.base import Store
from warmbatch.teams.uploaded_files import LocalCopy, TeamFile, read_blobs
from warmbatch_worker.options import Style, spelling, spelling_of
from warmbatch_worker.record import Record


class PendingInput(Record, frozen=True):
    """Written once the job holds its idempotency key, so that a create that was cut short runs nothing."""

    files: list[TeamFile]
    options: dict[str, Any]
    rules: Expectations
    least_rows: int
    most_rows: int  # That its team may have queued.
    option_style: Style = "key"  # How its submitter spells options, for the messages about its input.


def shard_pending_input(
    store: Store, job: JobRecord, ticket: PendingInput, guard: Callable[[Iterator[Row]], Iterator[Row]]
) -> None:
    enough = min(ticket.options.get("limit") or ticket.most_rows + 1, ticket.most_rows + 1)
    options = check_options(InputOptions, ticket.options | {"limit": enough})
    files = InputFiles((file.name, LocalCopy(file.name, read_blobs(store, file))) for file in ticket.files)
    with (
        spelling(spelling_of(ticket.option_style, InputOptions)),
        collecting_notes(quietly=True),
        open_input(files, options, job.model, ticket.rules) as source,
    ):
        if not job.model:
            raise BadInput(f"The first rows of {source.name} name no model; give them one.", "model_not_found")
        shard_input(store, job, source, guard)
