"""/v1/batches and /v1/models, as OpenAI has them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field, StringConstraints

from warmbatch.api.context import BATCH_PREFIX, Context, Item, RequestContext, bare_id, read_page
from warmbatch.api.errors import ApiError
from warmbatch.api.job_creation import Idempotency, create_pending_job
from warmbatch.api.schemas import Batch, Expiry, ModelObject, Page, kept_seconds
from warmbatch.errors import CorruptRecord
from warmbatch.fleet import control
from warmbatch.fleet.options import Priority, SubmitOptions
from warmbatch.formats.openai.endpoints.registry import EndpointUrl
from warmbatch.jobs.options import Options, Text, check_options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys
from warmbatch_worker.errors import Refused

router = APIRouter(tags=["Batches"])

Limit = Annotated[int, Query(ge=1, le=100)]
_Metadata = dict[Annotated[str, StringConstraints(max_length=64)], Annotated[str, StringConstraints(max_length=512)]]


class NewBatch(Options):
    input_file_id: str
    endpoint: EndpointUrl
    completion_window: str = Field(pattern="^([1-9][0-9]{0,3}[smhd]|none)$", examples=["24h"])
    metadata: Annotated[_Metadata, Field(max_length=16)] | None = None
    output_expires_after: Expiry | None = None
    priority: Priority | None = None
    model: Text | None = Field(None, description="Replaces the model that the rows name.")


@router.post("/batches")
def create_batch(context: Context, idempotency: Idempotency, body: NewBatch) -> Batch:
    file = context.file(body.input_file_id, "input_file_id")
    if file.purpose != "batch":
        raise ApiError(400, "That file holds results; give one with the purpose `batch`.", "input_file_id")
    deadline = None if body.completion_window == "none" else body.completion_window
    options = check_options(SubmitOptions, {"deadline": deadline, "priority": body.priority, "model": body.model})
    options = options.model_copy(update={"labels": body.metadata or {}})  # Unlike a label, a name here may hold "=".
    job = create_pending_job(
        context,
        idempotency,
        [file],
        options,
        endpoint=body.endpoint,
        output_seconds=kept_seconds(body.output_expires_after),
        window=body.completion_window,
    )
    return batch_of(context, job)


@router.get("/batches")
def list_batches(context: Context, after: str | None = None, limit: Limit = 20) -> Page[Batch]:
    return Page[Batch].of(*page_of_jobs(context, after, limit, Batch.of))


@router.get("/batches/{batch_id}")
def retrieve_batch(context: Context, batch_id: str) -> Batch:
    return batch_of(context, context.job(batch_id))


@router.post("/batches/{batch_id}/cancel")
def cancel_batch(context: Context, batch_id: str) -> Batch:
    job = context.job(batch_id)
    status = context.status(job)
    if status.is_final and status.state != "cancelled":
        raise ApiError(409, f"The batch has already ended as {status.state}.", code="batch_ended")
    control.cancel(context.connection, job)
    return batch_of(context, job)


@router.get("/models", tags=["Models"])
def list_models(context: Context) -> Page[ModelObject]:
    return Page[ModelObject].of([ModelObject(id=name) for name in context.service.models], has_more=False)


@router.get("/models/{model:path}", tags=["Models"])
def retrieve_model(context: Context, model: str) -> ModelObject:
    context.model(model, status=404)
    return ModelObject(id=model)


def batch_of(context: RequestContext, job: JobRecord) -> Batch:
    return Batch.of(job, context.status(job))


def page_of_jobs(
    context: RequestContext, after: str | None, limit: int, show: Callable[[JobRecord, Status], Item]
) -> tuple[list[Item], bool]:
    """Return one page of the team's jobs, newest first, and whether more follow."""

    def read(job_id: str) -> Item | None:
        with suppress(CorruptRecord, Refused):
            if job := context.find_job(job_id):
                return show(job, context.status(job))
        return None

    last = bare_id(BATCH_PREFIX, after, "after") if after else ""
    return read_page(context.store.names(keys.team_jobs(context.team.name), last, limit + 1), read, limit)
