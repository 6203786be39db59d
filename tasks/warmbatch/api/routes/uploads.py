"""/v1/uploads: a file in parts. They are stored where the file will be, so completing it copies nothing."""

import hashlib
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from msgspec.structs import replace
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from warmbatch.api.context import PART_PREFIX, UPLOAD_PREFIX, Context, RequestContext, bare_id
from warmbatch.api.errors import ApiError, not_found
from warmbatch.api.multipart import describe_form, read_form, too_large
from warmbatch.api.routes.files import UPLOAD_SECONDS, FileFields, begin_file
from warmbatch.api.schemas import ApiObject, FileObject, kept_seconds
from warmbatch.concurrency import in_parallel
from warmbatch.jobs.options import Options, Text
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.teams import uploaded_files
from warmbatch.teams.uploaded_files import FilePart, PartWriter, TeamFile
from warmbatch_worker.record import Record

router = APIRouter(tags=["Uploads"])


class NewUpload(FileFields):
    bytes: Annotated[int, Field(ge=0)]
    filename: Text
    mime_type: str


class Completion(Options):
    part_ids: Annotated[list[str], Field(max_length=10_000)]
    md5: str | None = None


class Upload(ApiObject):
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch"] = "batch"
    status: Literal["pending", "completed", "cancelled", "expired"]
    file: FileObject | None


class UploadPart(ApiObject):
    object: Literal["upload.part"] = "upload.part"
    created_at: int
    upload_id: str


class _UploadStart(Record, frozen=True):
    file: TeamFile  # It has no parts yet.
    bytes: int

    def key(self, name: str) -> str:
        return keys.upload_record(self.file.team, self.file.id, name)


class _UploadEnd(Record, frozen=True):
    file: TeamFile | None = None  # It is None if the upload was cancelled.

    @property
    def status(self) -> Literal["completed", "cancelled"]:
        return "completed" if self.file else "cancelled"


@router.post("/uploads")
def create_upload(context: Context, body: NewUpload) -> Upload:
    if body.bytes > context.service.max_file_bytes:
        raise too_large(context.service.max_file_bytes)
    id, now = begin_file(context)
    file = TeamFile(
        format=FORMAT,
        team=context.team.name,
        id=id,
        name=body.filename,
        purpose="batch",
        created_at=now,
        expires_at=now + kept_seconds(body.expires_after),
        parts=[],
    )
    context.storage.check(body.bytes)
    start = _UploadStart(file, body.bytes)
    return _upload_object(records.create_if_absent(context.store, start.key("upload"), start), None)


@router.post("/uploads/{upload_id}/parts", openapi_extra=describe_form("data", []))
async def add_part(context: Context, upload_id: str, request: Request) -> UploadPart:
    start, end, now = await run_in_threadpool(_find, context, upload_id)
    if end:
        raise _already_ended(end)
    name = records.new_id(now)
    writer = PartWriter(context.store, start.file.team, start.file.id, name, before_blob=context.storage.take)
    form = await read_form(request, "data", writer, start.bytes)
    if unknown := next(iter(form.fields), None):
        raise ApiError(400, f"`{unknown[:100]}` is not supported; remove it.", unknown[:100])
    await run_in_threadpool(records.create_if_absent, context.store, start.key(name), form.part)
    return UploadPart(id=PART_PREFIX + name, created_at=int(now), upload_id=UPLOAD_PREFIX + start.file.id)


@router.post("/uploads/{upload_id}/complete")
def complete_upload(context: Context, upload_id: str, body: Completion) -> Upload:
    """Repeating the request gives the same file."""
    start, end, now = _find(context, upload_id)
    if end is None:
        completed = _UploadEnd(_assemble(context, start, body, now))
        end = records.create_if_absent(context.store, start.key("end"), completed)
    if not end.file or [PART_PREFIX + part.name for part in end.file.parts] != body.part_ids:
        raise _already_ended(end)
    if not records.exists(context.store, start.key("published")):  # Else it may have been deleted since.
        uploaded_files.publish(context.store, end.file)
        context.store.create(start.key("published"), [])
    return _upload_object(start, end)


@router.post("/uploads/{upload_id}/cancel")
def cancel_upload(context: Context, upload_id: str) -> Upload:
    start, _, now = _find(context, upload_id)
    end = records.create_if_absent(context.store, start.key("end"), _UploadEnd())
    if end.file:
        raise _already_ended(end)
    # The parts go in a minute, so that a repeat of this request still finds the upload.
    uploaded_files.expire_at(context.store, now + 60, start.file.team, start.file.id)
    return _upload_object(start, end)


def _find(context: RequestContext, id: str) -> tuple[_UploadStart, _UploadEnd | None, float]:
    """Return the upload's first record, its last one if it has ended, and the time."""
    key = keys.upload_record(context.team.name, bare_id(UPLOAD_PREFIX, id), "upload")
    start = records.read(context.store, key, _UploadStart)
    if not start:
        raise not_found("upload", id)
    if (now := context.connection.now()) > start.file.created_at + UPLOAD_SECONDS:
        raise ApiError(400, "The upload has expired; begin a new one.", code="upload_expired")
    return start, records.read(context.store, start.key("end"), _UploadEnd), now


def _assemble(context: RequestContext, start: _UploadStart, body: Completion, now: float) -> TeamFile:
    """Return the file that the named parts make, after checking its size and any MD5."""

    def read(id: str) -> FilePart:
        if not (part := records.read(context.store, start.key(bare_id(PART_PREFIX, id, "part_ids")), FilePart)):
            raise not_found("part", id, "part_ids")
        return part

    lifetime = start.file.expires_at - start.file.created_at
    file = replace(start.file, created_at=now, expires_at=now + lifetime, parts=list(in_parallel(read, body.part_ids)))
    if file.bytes != start.bytes or len(set(file.parts)) < len(file.parts):
        message = f"The parts have {file.bytes:,} bytes and the upload {start.bytes:,}; name each part once."
        raise ApiError(400, message, "part_ids")
    if body.md5 is not None:
        digest = hashlib.md5(usedforsecurity=False)
        for blob in uploaded_files.read_blobs(context.store, file):
            digest.update(blob)
        if digest.hexdigest() != body.md5.lower():
            raise ApiError(
                400, f"The parts' MD5 is {digest.hexdigest()}; check their order, or send them again.", "md5"
            )
    return file


def _already_ended(end: _UploadEnd) -> ApiError:
    return ApiError(409, f"The upload is already {end.status}; begin a new one.", code="upload_ended")


def _upload_object(start: _UploadStart, end: _UploadEnd | None) -> Upload:
    return Upload(
        id=UPLOAD_PREFIX + start.file.id,
        bytes=start.bytes,
        created_at=int(start.file.created_at),
        expires_at=int(start.file.created_at + UPLOAD_SECONDS),
        filename=start.file.name,
        status=end.status if end else "pending",
        file=FileObject.of(end.file) if end and end.file else None,
    )
