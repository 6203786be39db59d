"""The routes for jobs beyond OpenAI's, on which the command line, the Python client and the page rest."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Literal

import msgspec
from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response, StreamingResponse

from warmbatch.api.context import BATCH_PREFIX, Context, RequestContext
from warmbatch.api.errors import ApiError
from warmbatch.api.job_creation import Idempotency, create_pending_job, create_retry
from warmbatch.api.replies import reply, replying
from warmbatch.api.routes.batches import Limit, batch_of, page_of_jobs
from warmbatch.api.routes.files import BYTES
from warmbatch.api.schemas import Batch, Deleted
from warmbatch.concurrency import in_parallel
from warmbatch.fleet import control
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.jobs.create.idempotency import find_job_by_key
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.options import Options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.progress.timeline import Point, read_points
from warmbatch.jobs.records import JobRecord
from warmbatch.jobs.results.sample_rows import SampleRow, sample_rows

router = APIRouter(tags=["Beyond OpenAI"])

_MAX_PARTS = 20_000

Format = Literal["jsonl", "csv", "tsv", "parquet", "xlsx", "objects"]


class NewJob(Options):
    input_file_ids: Annotated[list[str], Field(min_length=1, max_length=10_000)]
    options: SubmitOptions = Field(default_factory=SubmitOptions)


class Jobs(msgspec.Struct):
    data: list[Status]
    has_more: bool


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
def list_jobs(context: Context, after: str | None = None, limit: Limit = 20, key: str | None = None) -> Response:
    """List the jobs' statistics, newest first. With `key`, list only the job with that idempotency key."""
    if key is None:
        return reply(Jobs(*page_of_jobs(context, after, limit, lambda _, status: status)))
    keyed = find_job_by_key(context.store, key, context.team.name)
    # A Celery task's id is a key of the default team, whichever team has the job.
    job = context.find_job(keyed.id) if keyed else None
    return reply(Jobs([context.status(job)] if job else [], has_more=False))


@router.get("/batches/{batch_id}/statistics", responses=replying(Status))
def retrieve_statistics(context: Context, batch_id: str) -> Response:
    """Return what `warmbatch status --json` prints."""
    return reply(context.status(context.job(batch_id)))


@router.get("/batches/{batch_id}/timeline", responses=replying(list[Point]))
def retrieve_timeline(context: Context, batch_id: str) -> Response:
    """Each point is a time, and the rows, prompt tokens and completion tokens until then."""
    return reply(read_points(context.store, context.job(batch_id).id))


@router.get("/batches/{batch_id}/sample", responses=replying(list[SampleRow]))
def retrieve_sample(context: Context, batch_id: str, limit: Annotated[int, Query(ge=1, le=200)] = 20) -> Response:
    """Return some prompts beside their answers."""
    return reply(sample_rows(context.store, context.job(batch_id).id, limit))


@router.get("/batches/{batch_id}/results", response_class=StreamingResponse, responses={200: {"content": {BYTES: {}}}})
def download_results(context: Context, batch_id: str, format: Format = "jsonl", formula_guard: bool = True) -> Response:
    """Return the results in input order, failures included. While the job runs, return the rows that are finished.

    The format `objects` is the one that the Python client reads.
    """
    job = context.job(batch_id)
    job_format = format_of_job(job)
    if format not in (*job_format.file_types, "objects"):
        types = " or ".join(job_format.file_types)
        raise ApiError(400, f"{job_format.name}'s results are {types}, not {format}; leave `format` out.", "format")
    # The file is written whole first, so that a failure gives an error reply and not a download that is cut short.
    with context.heavy_work(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{BATCH_PREFIX}{job.id}.{format}")
        rows = _write_results(context, job, path, formula_guard and job.options.formula_guard)
        headers = {"Content-Length": str(path.stat().st_size), "x-warmbatch-rows": str(rows)}
        headers["Content-Disposition"] = f'attachment; filename="{path.name}"'
        return StreamingResponse(_blocks(path.open("rb")), media_type=BYTES, headers=headers)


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


def _write_results(context: RequestContext, job: JobRecord, path: Path, formula_guard: bool) -> int:
    if path.suffix != ".objects":
        return format_of_job(job).export(context.store, job, str(path), formula_guard=formula_guard).counters.rows
    rows = 0
    with path.open("wb") as file:
        for result in format_of_job(job).results(context.store, job):
            file.write(msgspec.json.encode(result) + b"\n")
            rows += 1
    return rows


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while block := file.read(2**20):
            yield block
