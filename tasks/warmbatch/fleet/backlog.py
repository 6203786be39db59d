"""The work that is left: each model's shards, in a form that KEDA's Redis scaler counts, and a team's rows."""

from contextlib import suppress
from typing import Any

from warmbatch.fleet import redis_keys
from warmbatch.fleet.board import Board, JobHints
from warmbatch.jobs import marks, records
from warmbatch.jobs.records import Manifest
from warmbatch.jobs.tickets import Ticket
from warmbatch.parallel import in_parallel
from warmbatch.store import keys
from warmbatch.store.base import Store
from warmbatch_worker.errors import Damaged, Refused


def publish_backlog(client: Any, fleet: str, shards_by_model: dict[str, int]) -> None:
    """A list only grows or shrinks by the difference, so a reader never sees it empty in between."""
    models = list({*shards_by_model, *(model.decode() for model in client.smembers(redis_keys.backlogs(fleet)))})
    reading, writing = client.pipeline(), client.pipeline()
    for model in models:
        reading.llen(redis_keys.backlog(model))
    for model, length in zip(models, reading.execute(), strict=True):
        key, wanted = redis_keys.backlog(model), shards_by_model.get(model, 0)
        if not wanted:
            writing.delete(key).srem(redis_keys.backlogs(fleet), model)
        elif wanted < length:
            writing.ltrim(key, 0, wanted - 1)
        elif wanted > length:
            writing.rpush(key, *[0] * (wanted - length)).sadd(redis_keys.backlogs(fleet), model)
    writing.execute()


def queued_rows(store: Store, board: Board, team: str) -> int:
    def rows_left(job_id: str, hints: JobHints) -> int:
        if not (job := records.find_job(store, job_id)) or job.terms.team != team:
            return 0
        if not (manifest := records.read(store, keys.manifest(job_id), Manifest)):
            return ticket.least_rows if (ticket := records.read(store, keys.ticket(job_id), Ticket)) else 0
        if not hints.tally:
            return manifest.rows
        hints.tally.fold()
        return manifest.rows - hints.tally.summary().totals.rows

    def readable_rows_left(hinted: tuple[str, JobHints]) -> int:
        with suppress(Damaged, Refused):  # One job's records must not stop every submission.
            return rows_left(*hinted)
        return 0

    active = [job_id for job_id, wanted in marks.of_all_jobs(store).items() if marks.takes_results(wanted)]
    return sum(in_parallel(readable_rows_left, zip(active, board.hints(active), strict=True)))
