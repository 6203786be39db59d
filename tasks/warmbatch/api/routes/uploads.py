"""/v1/uploads: a file in parts. They are stored where the file will be, so completing it copies nothing."""

import hashlib
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from msgspec.structs import replace
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from warmbatch.api.context import PART, UPLOAD, Calling, RequestContext, own_id
from warmbatch.api.errors import ApiError, not_found
from warmbatch.api.multipart import describe_form, read_form, too_large
from warmbatch.api.routes.files import UPLOAD_SECONDS, FileFields, begin_file
from warmbatch.api.schemas import File, Named, kept_seconds
from warmbatch.concurrency import in_parallel
from warmbatch.jobs.options import Options, Text
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.teams import uploaded_files
from warmbatch.teams.uploaded_files import Part, PartWriter, TeamFile
from warmbatch_worker.record import Record

router = APIRouter(tags=["Uploads"])


class NewUpload(FileFields):
    bytes: Annotated[int, Field(ge=0)]
    filename: Text
    mime_type: str


class Completion(Options):
    part_ids: Annotated[list[str], Field(max_length=10_000)]
    md5: str | None = None


class Upload(Named):
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch"] = "batch"
    status: Literal["pending", "completed", "cancelled", "expired"]
    file: File | None


class UploadPart(Named):
    object: Literal["upload.part"] = "upload.part"
    created_at: int
    upload_id: str


class _Begun(Record, frozen=True):
    file: TeamFile  # Without its parts.
    bytes: int

    def key(self, name: str) -> str:
        return keys.upload_record(self.file.team, self.file.id, name)


class _End(Record, frozen=True):
    file: TeamFile | None = None  # None if it was cancelled.


@router.post("/uploads")
def create_upload(caller: Calling, wish: NewUpload) -> Upload:
    if wish.bytes > caller.service.max_file_bytes:
        raise too_large(caller.service.max_file_bytes)
    id, now = begin_file(caller)
    expires_at = now + kept_seconds(wish.expires_after)
    begun = _Begun(TeamFile(FORMAT, caller.team.name, id, wish.filename, "batch", now, expires_at, []), wish.bytes)
    return _shown(records.create_if_absent(caller.store, begun.key("upload"), begun), None)


@router.post("/uploads/{upload_id}/parts", openapi_extra=describe_form("data", []))
async def add_part(caller: Calling, upload_id: str, request: Request) -> UploadPart:
    begun, end, now = await run_in_threadpool(_find, caller, upload_id)
    if end:
        raise _over(begun, end)
    writer = PartWriter(caller.store, begun.file.team, begun.file.id, name := records.new_id(now))
    form = await read_form(request, "data", writer, begun.bytes)
    if stray := next(iter(form.fields), None):
        raise ApiError(400, f"`{stray[:100]}` is not supported; remove it.", stray[:100])
    await run_in_threadpool(records.create_if_absent, caller.store, begun.key(name), form.part)
    return UploadPart(id=PART + name, created_at=int(now), upload_id=UPLOAD + begun.file.id)


@router.post("/uploads/{upload_id}/complete")
def complete_upload(caller: Calling, upload_id: str, wish: Completion) -> Upload:
    """The same again gives the same file."""
    begun, end, now = _find(caller, upload_id)
    end = end or records.create_if_absent(caller.store, begun.key("end"), _End(_assemble(caller, begun, wish, now)))
    if not end.file or [PART + part.name for part in end.file.parts] != wish.part_ids:
        raise _over(begun, end)
    if not records.exists(caller.store, begun.key("published")):  # Else it may have been deleted since.
        uploaded_files.publish(caller.store, end.file)
        caller.store.create(begun.key("published"), [])
    return _shown(begun, end)


@router.post("/uploads/{upload_id}/cancel")
def cancel_upload(caller: Calling, upload_id: str) -> Upload:
    begun, _, now = _find(caller, upload_id)
    if (end := records.create_if_absent(caller.store, begun.key("end"), _End())).file:
        raise _over(begun, end)
    uploaded_files.expire_at(
        caller.store, now + 60, begun.file.team, begun.file.id
    )  # After any repeat of this request.
    return _shown(begun, end)


def _find(caller: RequestContext, id: str) -> tuple[_Begun, _End | None, float]:
    begun = records.read(caller.store, keys.upload_record(caller.team.name, own_id(UPLOAD, id), "upload"), _Begun)
    if not begun:
        raise not_found("upload", id)
    if (now := caller.connection.now()) > begun.file.created_at + UPLOAD_SECONDS:
        raise ApiError(400, "The upload has expired; begin a new one.", code="upload_expired")
    return begun, records.read(caller.store, begun.key("end"), _End), now


def _assemble(caller: RequestContext, begun: _Begun, wish: Completion, now: float) -> TeamFile:
    def read(id: str) -> Part:
        if not (part := records.read(caller.store, begun.key(own_id(PART, id, "part_ids")), Part)):
            raise not_found("part", id, "part_ids")
        return part

    lifetime = begun.file.expires_at - begun.file.created_at
    file = replace(begun.file, created_at=now, expires_at=now + lifetime, parts=list(in_parallel(read, wish.part_ids)))
    if file.bytes != begun.bytes or len(set(file.parts)) < len(file.parts):
        message = f"The parts have {file.bytes:,} bytes and the upload {begun.bytes:,}; name each part once."
        raise ApiError(400, message, "part_ids")
    if wish.md5 is not None:
        digest = hashlib.md5(usedforsecurity=False)
        for piece in uploaded_files.read_pieces(caller.store, file):
            digest.update(piece)
        if digest.hexdigest() != wish.md5.lower():
            raise ApiError(
                400, f"The parts' MD5 is {digest.hexdigest()}; check their order, or send them again.", "md5"
            )
    return file


def _over(begun: _Begun, end: _End) -> ApiError:
    return ApiError(409, f"The upload is already {_shown(begun, end).status}; begin a new one.", code="upload_ended")


def _shown(begun: _Begun, end: _End | None) -> Upload:
    return Upload(
        id=UPLOAD + begun.file.id,
        bytes=begun.bytes,
        created_at=int(begun.file.created_at),
        expires_at=int(begun.file.created_at + UPLOAD_SECONDS),
        filename=begun.file.name,
        status="pending" if end is None else "completed" if end.file else "cancelled",
        file=File.of(end.file) if end and end.file else None,
    )
