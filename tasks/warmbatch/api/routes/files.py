"""/v1/files: uploading, listing, downloading and deleting a team's files."""

from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from warmbatch.api.context import FILE_PREFIX, Context, RequestContext, bare_id, read_page
from warmbatch.api.errors import ApiError
from warmbatch.api.multipart import describe_form, read_form
from warmbatch.api.schemas import Deleted, Expiry, FileObject, Page, kept_seconds
from warmbatch.errors import StoreError
from warmbatch.jobs.options import Options
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.teams import uploaded_files
from warmbatch.teams.uploaded_files import PartWriter, TeamFile

UPLOAD_SECONDS = 86400  # After this, what an unfinished upload has left is removed.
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


def begin_file(context: RequestContext) -> tuple[str, float]:
    """Return a new file's id and the time. Whatever a failed upload leaves under that id will be removed."""
    now = context.connection.now()
    id = records.new_id(now)
    uploaded_files.expire_at(context.store, now + UPLOAD_SECONDS + 3600, context.team.name, id)
    return id, now


@router.post("/files", openapi_extra=_FORM)
async def create_file(context: Context, request: Request) -> FileObject:
    id, now = await run_in_threadpool(begin_file, context)
    team = context.team.name
    try:
        writer = PartWriter(context.store, team, id, before_blob=context.storage.take)
        form = await read_form(request, "file", writer, context.service.max_file_bytes)
        if not form.filename:
            raise ApiError(400, "`file` must be a file with a name; for curl, write file=@PATH.", "file")
        expires_at = now + kept_seconds(_fields(form.fields).expires_after)
        if await run_in_threadpool(context.connection.now) > now + UPLOAD_SECONDS:
            raise ApiError(408, "The upload took more than a day; split the file.")
    except (ApiError, RequestValidationError):
        with suppress(StoreError):
            await run_in_threadpool(uploaded_files.remove, context.store, team, id)
        raise
    file = TeamFile(
        format=FORMAT,
        team=team,
        id=id,
        name=form.filename,
        purpose="batch",
        created_at=now,
        expires_at=expires_at,
        parts=[form.part],
    )
    return FileObject.of(await run_in_threadpool(uploaded_files.publish, context.store, file))


@router.get("/files")
def list_files(
    context: Context,
    purpose: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> Page[FileObject]:
    last = bare_id(FILE_PREFIX, after, "after") if after else ""
    folder = keys.team_files(context.team.name)
    if order == "desc":
        ids = context.store.names(folder, last, limit + 1)
    else:  # A store lists in one direction only.
        ids = (id for id in reversed(list(context.store.names(folder))) if not last or id < last)
    find = partial(uploaded_files.find_file, context.store, context.team.name, now=context.connection.now())

    def read(id: str) -> FileObject | None:
        return FileObject.of(file) if (file := find(id)) and purpose in (None, file.purpose) else None

    return Page[FileObject].of(*read_page(ids, read, limit))


@router.get("/files/{file_id}")
def retrieve_file(context: Context, file_id: str) -> FileObject:
    return FileObject.of(context.file(file_id))


@router.get("/files/{file_id}/content", response_class=StreamingResponse, responses={200: {"content": {BYTES: {}}}})
def download_file(context: Context, file_id: str) -> StreamingResponse:
    file = context.file(file_id)
    blobs = uploaded_files.read_blobs(context.store, file)
    first = next(blobs, b"")  # It is read now, while an outage can still be a 503.
    headers = {"Content-Length": str(file.bytes), "Content-Disposition": "attachment"}
    return StreamingResponse(chain([first], blobs), media_type=BYTES, headers=headers)


@router.delete("/files/{file_id}")
def delete_file(context: Context, file_id: str) -> Deleted:
    file = context.file(file_id)
    uploaded_files.withdraw(context.store, file.team, file.id, context.connection.now())
    return Deleted(id=FILE_PREFIX + file.id, object="file")


def _fields(given: dict[str, str]) -> FileFields:
    """Check the form's fields. The form spells a nested field as `expires_after[seconds]`."""
    prefix = "expires_after["
    expiry = {name[len(prefix) : -1]: given.pop(name) for name in list(given) if name.startswith(prefix)}
    try:
        return FileFields.model_validate({"expires_after": expiry or None} | given, strict=False)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from None
