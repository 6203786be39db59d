"""/v1/files."""

from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from warmbatch.api.context import FILE, Calling, RequestContext, own_id, page_of
from warmbatch.api.errors import ApiError
from warmbatch.api.multipart import describe_form, read_form
from warmbatch.api.schemas import Deleted, Expiry, File, Page, kept_seconds
from warmbatch.jobs.options import Options
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.teams import uploaded_files
from warmbatch.teams.uploaded_files import PartWriter, TeamFile
from warmbatch_worker.errors import StoreError

UPLOAD_SECONDS = 86400  # Then what an unfinished upload has left is removed.
BYTES = "application/octet-stream"

router = APIRouter(tags=["Files"])


class FileFields(Options):
    purpose: Literal["batch"]
    expires_after: Expiry | None = None


_FORM = describe_form(
    "file",
    ["purpose"],
    purpose={"enum": ["batch"]},
    **{f"expires_after[{name}]": schema for name, schema in Expiry.model_json_schema()["properties"].items()},
)


def begin_file(caller: RequestContext) -> tuple[str, float]:
    """Its id, and the time."""
    now = caller.connection.now()
    uploaded_files.expire_at(caller.store, now + UPLOAD_SECONDS + 3600, caller.team.name, id := records.new_id(now))
    return id, now


@router.post("/files", openapi_extra=_FORM)
async def create_file(caller: Calling, request: Request) -> File:
    (id, now), team = await run_in_threadpool(begin_file, caller), caller.team.name
    try:
        form = await read_form(request, "file", PartWriter(caller.store, team, id), caller.service.max_file_bytes)
        if not form.filename:
            raise ApiError(400, "`file` must be a file with a name; for curl, write file=@PATH.", "file")
        expires_at = now + kept_seconds(_fields(form.fields).expires_after)
        if await run_in_threadpool(caller.connection.now) > now + UPLOAD_SECONDS:
            raise ApiError(408, "The upload took more than a day; split the file.")
    except (ApiError, RequestValidationError):
        with suppress(StoreError):
            await run_in_threadpool(uploaded_files.remove, caller.store, team, id)
        raise
    file = TeamFile(FORMAT, team, id, form.filename, "batch", now, expires_at, [form.part])
    return File.of(await run_in_threadpool(uploaded_files.publish, caller.store, file))


@router.get("/files")
def list_files(
    caller: Calling,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Page[File]:
    last, place = own_id(FILE, after, "after") if after else "", keys.team_files(caller.team.name)
    if order == "desc":
        ids = caller.store.names(place, last, limit + 1)
    else:  # A store lists in one direction only.
        ids = (id for id in reversed(list(caller.store.names(place))) if not last or id < last)
    find = partial(uploaded_files.find_file, caller.store, caller.team.name, now=caller.connection.now())

    def read(id: str) -> File | None:
        return File.of(file) if (file := find(id)) and purpose in (None, file.purpose) else None

    return Page[File].of(*page_of(ids, read, limit))


@router.get("/files/{file_id}")
def retrieve_file(caller: Calling, file_id: str) -> File:
    return File.of(caller.file(file_id))


@router.get("/files/{file_id}/content", response_class=StreamingResponse, responses={200: {"content": {BYTES: {}}}})
def download_file(caller: Calling, file_id: str) -> StreamingResponse:
    pieces = uploaded_files.read_pieces(caller.store, file := caller.file(file_id))
    first = next(pieces, b"")  # While an outage can still be a 503.
    headers = {"Content-Length": str(file.bytes), "Content-Disposition": "attachment"}
    return StreamingResponse(chain([first], pieces), media_type=BYTES, headers=headers)


@router.delete("/files/{file_id}")
def delete_file(caller: Calling, file_id: str) -> Deleted:
    file = caller.file(file_id)
    uploaded_files.withdraw(caller.store, file.team, file.id, caller.connection.now())
    return Deleted(id=FILE + file.id, object="file")


def _fields(given: dict[str, str]) -> FileFields:
    expiry = {name[14:-1]: given.pop(name) for name in list(given) if name.startswith("expires_after[")}
    try:
        return FileFields.model_validate({"expires_after": expiry or None} | given, strict=False)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None
