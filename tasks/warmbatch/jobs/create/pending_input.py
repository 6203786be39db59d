"""The input of a job that came through the API, which a controller has yet to check and split into shards."""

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
    """It is written once the job holds its idempotency key, so that a request that was cut short runs nothing."""

    files: list[TeamFile]
    options: dict[str, Any]
    rules: Expectations
    least_rows: int
    most_rows: int  # The most that its team may have queued.
    option_style: Style = "key"  # How its submitter spells options, for the messages about its input.


def shard_pending_input(
    store: Store, job: JobRecord, pending: PendingInput, guard: Callable[[Iterator[Row]], Iterator[Row]]
) -> None:
    enough = min(pending.options.get("limit") or pending.most_rows + 1, pending.most_rows + 1)
    options = check_options(InputOptions, pending.options | {"limit": enough})
    files = InputFiles((file.name, LocalCopy(file.name, read_blobs(store, file))) for file in pending.files)
    with (
        spelling(spelling_of(pending.option_style, InputOptions)),
        collecting_notes(quietly=True),
        open_input(files, options, job.model, pending.rules) as source,
    ):
        if not job.model:
            raise BadInput(f"The first rows of {source.name} name no model; give them one.", "model_not_found")
        shard_input(store, job, source, guard)
