"""OpenAI's objects, made from our records."""

from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from warmbatch.api.context import BATCH_PREFIX, FILE_PREFIX
from warmbatch.jobs.options import Options
from warmbatch.jobs.progress.status import State, Status
from warmbatch.jobs.records import JobRecord
from warmbatch.teams.uploaded_files import KEPT_SECONDS, TeamFile


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


class Expiry(Options):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Field(ge=3600, le=KEPT_SECONDS)]


def kept_seconds(expiry: Expiry | None) -> int:
    return expiry.seconds if expiry else KEPT_SECONDS


class ApiObject(BaseModel):
    id: str


Item = TypeVar("Item", bound=ApiObject)


class Page(BaseModel, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, items: list[Item], has_more: bool) -> Self:
        first_id = items[0].id if items else None
        last_id = items[-1].id if items else None
        return cls(data=items, first_id=first_id, last_id=last_id, has_more=has_more)


class Deleted(ApiObject):
    object: Literal["file", "batch"]
    deleted: bool = True


class ModelObject(ApiObject):
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "warmbatch"


class FileObject(ApiObject):
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"

    @classmethod
    def of(cls, file: TeamFile) -> Self:
        return cls(
            id=FILE_PREFIX + file.id,
            bytes=file.bytes,
            created_at=int(file.created_at),
            expires_at=int(file.expires_at),
            filename=file.name,
            purpose=file.purpose,
        )


class BatchError(BaseModel):
    code: str
    message: str
    param: str | None = None
    line: int | None


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[BatchError]


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class InputDetails(BaseModel):
    cached_tokens: int


class OutputDetails(BaseModel):
    reasoning_tokens: int


class BatchUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputDetails
    output_tokens: int
    output_tokens_details: OutputDetails
    total_tokens: int


class Batch(ApiObject):
    object: Literal["batch"] = "batch"
    status: State
    endpoint: str
    model: str | None
    input_file_id: str = Field(description="Empty for a job that came without a file.")
    completion_window: str
    output_file_id: str | None
    error_file_id: str | None
    errors: BatchErrors | None
    created_at: int
    expires_at: int | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts
    usage: BatchUsage
    metadata: dict[str, str] | None
    priority: int
    retry_of: str | None
    waiting_for: str | None
    notes: list[str] = Field(description="What was noted while the input was read.")

    @classmethod
    def of(cls, job: JobRecord, status: Status) -> Self:
        rows = status.rows
        tokens = status.tokens
        error = BatchError(code=status.error_code or "batch_failed", message=status.error or "", line=status.error_line)
        return cls(
            id=BATCH_PREFIX + job.id,
            status=status.state,
            endpoint=job.endpoint or (job.prompt_spec.endpoint if job.prompt_spec else "/v1/chat/completions"),
            model=job.model or None,
            input_file_id=job.input_file and FILE_PREFIX + job.input_file,
            completion_window=job.window or _window(job.options.deadline),
            output_file_id=f"{FILE_PREFIX}{job.id}-output" if status.is_final and rows.succeeded else None,
            error_file_id=f"{FILE_PREFIX}{job.id}-error" if status.is_final and rows.failed else None,
            errors=BatchErrors(data=[error]) if status.state == "failed" else None,
            created_at=int(job.created_at),
            request_counts=RequestCounts(total=rows.total, completed=rows.succeeded, failed=rows.failed),
            usage=BatchUsage(
                input_tokens=tokens.prompt,
                input_tokens_details=InputDetails(cached_tokens=max(0, tokens.prompt - tokens.prompt_computed)),
                output_tokens=tokens.completion,
                output_tokens_details=OutputDetails(reasoning_tokens=tokens.reasoning),
                total_tokens=tokens.prompt + tokens.completion,
            ),
            metadata=status.labels or None,
            priority=status.priority,
            retry_of=status.retry_of and BATCH_PREFIX + status.retry_of,
            waiting_for=status.waiting_for,
            notes=status.notes,
            **_times(status),
        )


def _window(seconds: float | None) -> str:
    if seconds is None:
        return "none"
    return f"{seconds // 3600:.0f}h" if seconds % 3600 == 0 else f"{seconds:.10g}s"


def _times(status: Status) -> dict[str, Any]:
    """Return the batch's times. Where an earlier release's `run` stored none, the nearest one stands in."""
    began = status.validated_at or (status.created_at if status.rows.total else None)
    times = {"expires_at": status.expires_at, "in_progress_at": began}
    ended = status.closed_at or status.ended_at or status.created_at + status.seconds.run
    if status.state in ("cancelling", "cancelled"):
        times["cancelling_at"] = status.closing_at or ended
    elif status.state in ("finalizing", "completed"):
        times["finalizing_at"] = status.closing_at or ended
    if status.is_final:
        times[f"{status.state}_at"] = ended
    return {name: int(time) for name, time in times.items() if time}
