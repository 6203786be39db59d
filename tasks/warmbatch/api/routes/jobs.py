"""The routes for jobs beyond OpenAI's, on which the command line, the Python client and the page rest."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from warmbatch.api.context import BATCH_PREFIX, Context
from warmbatch.api.errors import ApiError
from warmbatch.api.job_creation import Idempotency, create_pending_job, create_retry
from warmbatch.api.job_search import JobFilter, Jobs, SearchedState, search_jobs
from warmbatch.api.replies import reply, replying
from warmbatch.api.routes.batches import Limit, batch_of, page_of_jobs
from warmbatch.api.schemas import Batch, Deleted
from warmbatch.concurrency import in_parallel
from warmbatch.errors import CorruptRecord
from warmbatch.fleet import control
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.jobs.create.idempotency import find_job_by_key
from warmbatch.jobs.deletion import retries_of
from warmbatch.jobs.options import Options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.progress.throughput import Span, read_throughput
from warmbatch.jobs.progress.timeline import Point, read_points
from warmbatch.jobs.results.sample_rows import SampleRow, sample_rows
from warmbatch_worker.errors import Refused

router = APIRouter(tags=["Beyond OpenAI"])

_MAX_PARTS = 20_000


class NewJob(Options):
    input_file_ids: Annotated[list[str], Field(min_length=1, max_length=10_000)]
    options: SubmitOptions = Field(default_factory=SubmitOptions)


@router.post("/jobs")
def create_job(context: Context, idempotency: Idempotency, body: NewJob) -> Batch:
    """Create a job from a Batch file or a table, with the options of `warmbatch submit`."""
    files = []
    parts = 0
    size = 0
    for file in in_parallel(lambda id: context.file(id, "input_file_ids"), body.input_file_ids):
        files.append(file)
        parts += len(file.parts)
        size += file.bytes
        if parts > _MAX_PARTS or size > context.service.max_file_bytes:
            limits = f"{context.service.max_file_bytes:,} bytes in {_MAX_PARTS:,} parts"
            raise ApiError(413, f"A job's files may have {limits} together; split it.", "input_file_ids", "too_large")
    return batch_of(context, create_pending_job(context, idempotency, files, body.options))


@router.get("/jobs", responses=replying(Jobs))
def list_jobs(
    context: Context,
    after: str | None = None,
    limit: Limit = 20,
    key: str | None = None,
    state: SearchedState | None = None,
    label: str = "",
    model: str = "",
) -> Response:
    """List the jobs' statistics, newest first. With `key`, list only the job with that idempotency key.

    `state`, `label` and `model` filter the list. A request searches at most 500 jobs, so a page may be empty although
    `has_more` is true. Give its `last_id` as `after` to go on.
    """
    if key is not None:
        keyed = find_job_by_key(context.store, key, context.team.name)
        # A Celery task's id is a key of the default team, whichever team has the job.
        job = context.find_job(keyed.id) if keyed else None
        return reply(Jobs.of([context.status(job)] if job else [], has_more=False))
    if state or label or model:
        return reply(search_jobs(context, JobFilter(state=state, label=label, model=model), after, limit))
    return reply(Jobs.of(*page_of_jobs(context, after, limit, lambda _, status: status)))


@router.get("/batches/{batch_id}/statistics", responses=replying(Status))
def retrieve_statistics(context: Context, batch_id: str) -> Response:
    """Return what `warmbatch status --json` prints."""
    return reply(context.status(context.job(batch_id)))


@router.get("/batches/{batch_id}/timeline", responses=replying(list[Point]))
def retrieve_timeline(context: Context, batch_id: str) -> Response:
    """Each point is a time, and the rows, prompt tokens and completion tokens until then."""
    return reply(read_points(context.store, context.job(batch_id).id))


@router.get("/batches/{batch_id}/throughput", responses=replying(list[Span]))
def retrieve_throughput(context: Context, batch_id: str) -> Response:
    """Return the job's average tokens a second in each of up to 40 spans of time."""
    return reply(read_throughput(context.store, context.status(context.job(batch_id))))


@router.get("/batches/{batch_id}/sample", responses=replying(list[SampleRow]))
def retrieve_sample(context: Context, batch_id: str, limit: Annotated[int, Query(ge=1, le=200)] = 20) -> Response:
    """Return some prompts beside their answers."""
    return reply(sample_rows(context.store, context.job(batch_id), limit))


@router.get("/batches/{batch_id}/retries", responses=replying(list[Status]))
def list_retries(context: Context, batch_id: str, limit: Limit = 20) -> Response:
    """List the statistics of the jobs that retry this one, newest first."""

    def read(job_id: str) -> Status | None:
        with suppress(CorruptRecord, Refused):
            if job := context.find_job(job_id):
                return context.status(job)
        return None

    ids = sorted(retries_of(context.store, context.job(batch_id).id))[:limit]
    return reply([status for status in in_parallel(read, ids) if status])


@router.post("/batches/{batch_id}/retry")
def retry_batch(context: Context, idempotency: Idempotency, batch_id: str, body: RetryOptions | None = None) -> Batch:
    """Create a batch that reruns the failed rows, or those that were cut off. Its results are the whole merged set."""
    return batch_of(context, create_retry(context, idempotency, context.job(batch_id), body or RetryOptions()))


@router.post("/batches/{batch_id}/pause")
def pause_batch(context: Context, batch_id: str) -> Batch:
    job = context.job(batch_id)
    control.set_paused(context.connection, job, paused=True)
    return batch_of(context, job)


@router.post("/batches/{batch_id}/resume")
def resume_batch(context: Context, batch_id: str) -> Batch:
    job = context.job(batch_id)
    control.set_paused(context.connection, job, paused=False)
    return batch_of(context, job)


@router.delete("/batches/{batch_id}")
def delete_batch(context: Context, batch_id: str, with_retries: bool = False) -> Deleted:
    """Stop the batch, and remove its rows, its results and its output and error files."""
    job_id = context.job(batch_id).id
    control.delete(context.connection, job_id, with_retries)
    return Deleted(id=BATCH_PREFIX + job_id, object="batch")
