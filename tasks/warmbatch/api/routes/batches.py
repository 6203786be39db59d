"""/v1/batches and /v1/models, as OpenAI has them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field, StringConstraints

from warmbatch.api.context import BATCH, Calling, Item, RequestContext, own_id, page_of
from warmbatch.api.errors import ApiError
from warmbatch.api.job_creation import Attempting, admit
from warmbatch.api.schemas import Batch, Expiry, Model, Page, kept_seconds
from warmbatch.fleet import control
from warmbatch.fleet.options import Priority, SubmitOptions
from warmbatch.formats.openai.endpoints.registry import EndpointUrl
from warmbatch.jobs.options import Options, Text, check_options
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys
from warmbatch_worker.errors import CorruptRecord, Refused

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
def create_batch(caller: Calling, attempt: Attempting, wish: NewBatch) -> Batch:
    if (file := caller.file(wish.input_file_id, "input_file_id")).purpose != "batch":
        raise ApiError(400, "That file holds results; give one with the purpose `batch`.", "input_file_id")
    deadline = None if wish.completion_window == "none" else wish.completion_window
    options = check_options(SubmitOptions, {"deadline": deadline, "priority": wish.priority, "model": wish.model})
    options = options.model_copy(update={"labels": wish.metadata or {}})  # Unlike a label, a name here may hold "=".
    return shown(
        caller,
        admit(
            caller,
            attempt,
            [file],
            options,
            wish.endpoint,
            kept_seconds(wish.output_expires_after),
            wish.completion_window,
        ),
    )


@router.get("/batches")
def list_batches(caller: Calling, after: str | None = None, limit: Limit = 20) -> Page[Batch]:
    return Page[Batch].of(*page_of_jobs(caller, after, limit, Batch.of))


@router.get("/batches/{batch_id}")
def retrieve_batch(caller: Calling, batch_id: str) -> Batch:
    return shown(caller, caller.job(batch_id))


@router.post("/batches/{batch_id}/cancel")
def cancel_batch(caller: Calling, batch_id: str) -> Batch:
    if (status := caller.status(job := caller.job(batch_id))).is_final and status.state != "cancelled":
        raise ApiError(409, f"The batch has already ended as {status.state}.", code="batch_ended")
    control.cancel(caller.connection, job)
    return shown(caller, job)


@router.get("/models", tags=["Models"])
def list_models(caller: Calling) -> Page[Model]:
    return Page[Model].of([Model(id=name) for name in caller.service.models], has_more=False)


@router.get("/models/{model:path}", tags=["Models"])
def retrieve_model(caller: Calling, model: str) -> Model:
    caller.model(model, status=404)
    return Model(id=model)


def shown(caller: RequestContext, job: JobRecord) -> Batch:
    return Batch.of(job, caller.status(job))


def page_of_jobs(
    caller: RequestContext, after: str | None, limit: int, show: Callable[[JobRecord, Status], Item]
) -> tuple[list[Item], bool]:
    def read(job_id: str) -> Item | None:
        with suppress(CorruptRecord, Refused):
            if job := caller.find_job(job_id):
                return show(job, caller.status(job))
        return None

    last = own_id(BATCH, after, "after") if after else ""
    return page_of(caller.store.names(keys.team_jobs(caller.team.name), last, limit + 1), read, limit)
