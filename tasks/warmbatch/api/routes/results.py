"""The routes that give a job's results as a file: to a program with a key, and to a browser through a link.

A browser saves a reply straight to disk only if it follows a link, and a link cannot carry a header. So the page first
asks, with its key, for a random token that stands for one download.
"""

import secrets
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Literal, cast

import msgspec
from fastapi import APIRouter, Request
from starlette.responses import Response, StreamingResponse

from warmbatch.api.auth import Team
from warmbatch.api.context import BATCH_PREFIX, Context, RequestContext, Service
from warmbatch.api.errors import ApiError
from warmbatch.api.replies import reply, replying
from warmbatch.api.routes.files import BYTES
from warmbatch.fleet.redis import redis_keys
from warmbatch.jobs.formats.registry import format_of_job
from warmbatch.jobs.records import JobRecord

router = APIRouter(tags=["Beyond OpenAI"])
keyless_router = APIRouter(include_in_schema=False)

_LINK_SECONDS = 60

Format = Literal["jsonl", "csv", "tsv", "parquet", "xlsx", "objects"]


class DownloadLink(msgspec.Struct):
    path: str  # It is relative to the server's address, and works once, within a minute.


class _Download(msgspec.Struct, frozen=True, kw_only=True):
    team: Team
    job_id: str
    format: Format
    formula_guard: bool
    only_errors: bool


@router.get("/batches/{batch_id}/results", response_class=StreamingResponse, responses={200: {"content": {BYTES: {}}}})
def download_results(
    context: Context, batch_id: str, format: Format = "jsonl", formula_guard: bool = True, only_errors: bool = False
) -> Response:
    """Return the results in input order, failures included. While the job runs, return the rows that are finished.

    The format `objects` is the one that the Python client reads. With `only_errors`, return only the failed rows.
    """
    job = context.job(batch_id)
    _check_format(job, format, only_errors)
    name = f"{BATCH_PREFIX}{job.id}{'_errors' if only_errors else ''}.{format}"
    # The file is written whole first, so that a failure gives an error reply and not a download that is cut short.
    with context.heavy_work(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        job_format = format_of_job(job)
        if only_errors:
            rows = _write_lines(path, (each.line for each in job_format.results(context.store, job) if each.error))
        elif format == "objects":
            rows = _write_lines(path, job_format.results(context.store, job))
        else:
            is_guarded = formula_guard and job.options.formula_guard
            rows = job_format.export(context.store, job, str(path), formula_guard=is_guarded).counters.rows
        headers = {"Content-Length": str(path.stat().st_size), "x-warmbatch-rows": str(rows)}
        headers["Content-Disposition"] = f'attachment; filename="{name}"'
        return StreamingResponse(_blocks(path.open("rb")), media_type=BYTES, headers=headers)


@router.post("/batches/{batch_id}/results/link", responses=replying(DownloadLink))
def create_results_link(
    context: Context, batch_id: str, format: Format = "jsonl", formula_guard: bool = True, only_errors: bool = False
) -> Response:
    """Return a path that gives the same as `results` without a key. It works once, within a minute."""
    job = context.job(batch_id)
    # A browser does not show why a download was refused, so what can be checked is checked now.
    _check_format(job, format, only_errors)
    if format == "xlsx":
        with tempfile.TemporaryDirectory() as folder:
            format_of_job(job).check_output(f"{folder}/results.xlsx")  # Its library may not be installed.
    if not context.status(job).rows.total:
        raise ApiError(400, f"Job {job.id} has no rows, so it has no results.", code="refused")
    download = _Download(
        team=context.team, job_id=job.id, format=format, formula_guard=formula_guard, only_errors=only_errors
    )
    token = secrets.token_urlsafe(32)
    with context.connection.required_cache() as cache:
        cache.redis.set(redis_keys.download(cache.fleet, token), msgspec.json.encode(download), ex=_LINK_SECONDS)
    return reply(DownloadLink(f"downloads/{token}"))


@keyless_router.get("/downloads/{token}")
def follow_results_link(request: Request, token: str) -> Response:
    service: Service = request.app.state.service
    with service.connection.required_cache() as cache:
        key = redis_keys.download(cache.fleet, token)
        stored = cast(bytes | None, cache.redis.get(key))
        if not stored or not cache.redis.delete(key):  # Of two requests at once, only one deletes it.
            raise ApiError(404, "This link was used already or is too old; ask for another.", code="not_found")
    download = msgspec.json.decode(stored, type=_Download)
    context = RequestContext(service, download.team)
    return download_results(context, download.job_id, download.format, download.formula_guard, download.only_errors)


def _check_format(job: JobRecord, format: Format, only_errors: bool) -> None:
    if only_errors and format != "jsonl":
        raise ApiError(400, f"The errors alone are jsonl, not {format}; leave `format` out.", "format")
    job_format = format_of_job(job)
    if format not in (*job_format.file_types, "objects"):
        types = " or ".join(job_format.file_types)
        raise ApiError(400, f"{job_format.name}'s results are {types}, not {format}; leave `format` out.", "format")


def _write_lines(path: Path, values: Iterable[object]) -> int:
    """Write each value as a line of JSON, and return how many there were."""
    count = 0
    with path.open("wb") as file:
        for value in values:
            file.write(msgspec.json.encode(value) + b"\n")
            count += 1
    return count


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        while block := file.read(2**20):
            yield block
