"""Each team's list of jobs, and the total of what they used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from warmbatch.jobs import records
from warmbatch.jobs.records import Job, Manifest
from warmbatch.jobs.status import Status
from warmbatch.parallel import in_parallel
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Damaged, Refused


@dataclass
class Usage:
    jobs: int = 0
    rows: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


def list_older_jobs(store: Store) -> None:
    """Once for a store: releases before format 3 kept no lists."""

    def list_job(job_id: str) -> None:
        with suppress(Damaged, Refused):
            if job := records.find_job(store, job_id):
                records.list_job(store, job)

    if not records.exists(store, keys.LISTED):
        for _ in in_parallel(list_job, store.folders(keys.JOBS)):
            pass
        store.create(keys.LISTED, [])


def note_usage(store: Store, job: Job, status: Status) -> None:
    """In the key's name, so that a listing is enough for the sum. It outlives the job."""
    manifest = records.read(store, keys.manifest(job.id), Manifest) or Manifest([])
    earlier = manifest.kept + manifest.reused
    used = (
        status.rows.succeeded - earlier.succeeded,
        status.tokens.prompt - earlier.prompt_tokens,
        status.tokens.completion - earlier.completion_tokens,
    )
    store.create(keys.usage(job.terms.team) + "-".join([job.id, *(f"{max(0, each):015}" for each in used)]), [])


def total_usage(store: Store, team: str) -> Usage:
    total = Usage()
    for rows, input_tokens, output_tokens in _last_notes(store, team):
        total.jobs += 1
        total.rows += rows
        total.input_tokens += input_tokens
        total.output_tokens += output_tokens
    return total


def _last_notes(store: Store, team: str) -> Iterator[Iterator[int]]:
    """A job that is deleted as it ends may have two, of which the larger is the later."""
    notes = (name.split("-") for name in store.names(keys.usage(team)))
    return (map(int, list(own)[-1][1:]) for _, own in groupby(notes, lambda note: note[0]))
