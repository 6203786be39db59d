"""Keeps the total of what each team's jobs have used."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store


@dataclass
class Usage:
    jobs: int = 0
    rows: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def record_usage(store: Store, job: JobRecord, status: Status) -> None:
    """Store what the job used. The numbers are in a key's name, so a listing gives the sum. They outlive the job."""
    manifest = records.read(store, keys.manifest(job.id), Manifest) or Manifest([])
    earlier = manifest.kept + manifest.reused
    used = (
        status.rows.succeeded - earlier.succeeded,
        status.tokens.prompt - earlier.prompt_tokens,
        status.tokens.completion - earlier.completion_tokens,
    )
    store.create(keys.usage(job.options.team) + "-".join([job.id, *(f"{max(0, each):015}" for each in used)]), [])


def total_usage(store: Store, team: str) -> Usage:
    total = Usage()
    for rows, input_tokens, output_tokens in _usage_of_jobs(store, team):
        total.jobs += 1
        total.rows += rows
        total.input_tokens += input_tokens
        total.output_tokens += output_tokens
    return total


def _usage_of_jobs(store: Store, team: str) -> Iterator[Iterator[int]]:
    """Yield each job's numbers. A job that is deleted as it ends may have two keys, and the larger is the later."""
    notes = (name.split("-") for name in store.names(keys.usage(team)))
    return (map(int, list(own)[-1][1:]) for _, own in groupby(notes, lambda note: note[0]))
