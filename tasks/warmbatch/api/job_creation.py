"""Checks what a team asks for against its limits, and makes the job. A controller reads the input afterwards."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated

from fastapi import Depends, Header
from msgspec.structs import replace
from redis import RedisError

from warmbatch.api.context import RequestContext
from warmbatch.api.errors import ApiError
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.redis.queued_rows import QueuedRows
from warmbatch.fleet.submission import pin_to_reuse, submit_retry, submitted_job
from warmbatch.formats.openai.reader import Expectations, sniff
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.formats.text_files import open_lines
from warmbatch.jobs.create.idempotency import IdempotencyKey, is_held, open_job
from warmbatch.jobs.create.pending_input import PendingInput
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.formats.registry import format_for_options
from warmbatch.jobs.options import ConstraintOptions, InputOptions, MediaOptions
from warmbatch.jobs.records import JobRecord
from warmbatch.storage import keys, records
from warmbatch.teams.uploaded_files import LocalCopy, TeamFile, read_blobs
from warmbatch_worker.options import Style, current_style, option_name, spelling, spelling_of
from warmbatch_worker.startup_cache import digest_of

_REPEAT_SECONDS = 3600  # This is longer than the official client's three tries of 10 minutes each.
# The start of a file, which is read for its model and endpoint, ends at either of these limits.
_SNIFF_BYTES = 4 * 2**20
_SNIFF_BLOBS = 100


@dataclass(frozen=True)
class IdempotencyHeaders:
    """The headers that say that a request may have been made before."""

    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=1024)] = None
    x_stainless_retry_count: Annotated[int, Header(ge=0)] = 0

    def key(self, context: RequestContext, request: object, own_key: str | None = None) -> IdempotencyKey:
        """Return the key that was given. Without one, make one that finds the first try of a repeated request."""
        if own_key and self.idempotency_key not in (None, own_key):
            raise ApiError(400, "There are two idempotency keys; give one.", "idempotency_key")
        if key := own_key or self.idempotency_key:
            return IdempotencyKey(key)
        key = f"request:{digest_of(request)}"
        arrived = context.connection.now() - (time.monotonic() - context.arrived)
        if self.x_stainless_retry_count:
            return IdempotencyKey(key, since=arrived - _REPEAT_SECONDS)
        return IdempotencyKey(key, since=arrived, is_first_try=True)  # Its own retry may overtake it.


Idempotency = Annotated[IdempotencyHeaders, Depends()]


def create_pending_job(
    context: RequestContext,
    idempotency: IdempotencyHeaders,
    files: list[TeamFile],
    options: SubmitOptions,
    *,
    endpoint: str | None = None,
    output_seconds: int = 0,
    window: str = "",
) -> JobRecord:
    """Store a job whose input is uploaded files. It has no shards until a controller has read them."""
    options = _with_team_limits(context, options)
    if options.given(ConstraintOptions.model_fields):
        prompt_spec = context.call_isolated(partial(_prompt_spec, options, current_style()))
    else:
        prompt_spec = options.prompt_spec()
    job_format = format_for_options(options)
    if len(files) > 1 and not job_format.takes_several_files:
        raise ApiError(400, "Only a table can be in several files; give one.", "input_file_ids")
    sniffed = _sniff_file(context, files[0]) if job_format.lines_are_requests else Expectations()
    model = _choose_model(context, options.model or sniffed.model, must_know=not job_format.lines_are_requests)
    options = options.model_copy(update={"adapters": _adapters(context, model, options)})
    input_options = options.model_dump(include=set(InputOptions.model_fields), exclude_defaults=True)
    if options.reuse:
        input_options["reuse"] = context.job(options.reuse, "reuse").id
        pin_to_reuse(context.store, input_options["reuse"], options, model)
    request = [[file.id for file in files], options.model_dump(), endpoint, output_seconds]
    key = idempotency.key(context, request, options.idempotency_key)
    rows = _least_rows(files[0], options) if job_format.lines_are_requests else 0
    with context.connection.submitting() as (store, cache):
        content = [[file.name.rpartition("/")[0], *(part.digest for part in file.parts)] for file in files]
        new = submitted_job(
            options,
            now=cache.now(),
            input_name=files[0].name,
            model=model,
            input_digest=digest_of([content, input_options, endpoint]),
            prompt_spec=prompt_spec,
            endpoint=endpoint or sniffed.url or (prompt_spec.endpoint if prompt_spec else ""),
        )
        new = replace(new, input_file=files[0].id, output_seconds=output_seconds, window=window)
        queued_rows = QueuedRows(cache)
        if not is_held(store, key, context.team.name):
            context.storage.check()
            _reserve(context, queued_rows, new.id, rows)
        job = None
        try:
            job = open_job(store, new, key)
        finally:
            if job is not new:
                with suppress(RedisError):
                    queued_rows.update({(context.team.name, new.id): 0})
        rows_model = None if options.model else sniffed.model or model or None
        expected = Expectations(rows_model, endpoint, context.service.names_of(model))
        pending = PendingInput(
            files=files,
            options=input_options,
            rules=expected,
            least_rows=rows,
            most_rows=context.team.max_queued_rows,
            option_style=current_style(),
        )
        records.write(store, keys.pending_input(job.id), pending)
        purge_if_deleted(store, job.id)
        with suppress(RedisError):
            cache.request_refresh(job.id)
    return job


def create_retry(
    context: RequestContext, idempotency: IdempotencyHeaders, parent: JobRecord, options: RetryOptions
) -> JobRecord:
    if parent.model not in context.service.models.values():
        context.model(parent.model)  # This refuses a model that is no longer served.
    priority = min(parent.options.priority, context.team.max_priority) if options.priority is None else options.priority
    _check_output_and_priority(context, options.output, priority)
    key = idempotency.key(context, [parent.id, options.model_dump()])
    parent = replace(parent, options=replace(parent.options, output=None))
    with context.heavy_work(), context.connection.submitting() as (store, cache):
        queued_rows = QueuedRows(cache)
        reservation = records.new_id(cache.now())  # It holds the room until the retry has an id, and counts itself.
        if not is_held(store, key, context.team.name):
            context.storage.check()
            rows = context.status(parent).rows
            _reserve(context, queued_rows, reservation, rows.cut_off if options.cut_off else rows.failed)
        try:
            return submit_retry(store, cache, parent, options.model_copy(update={"priority": priority}), key)
        finally:
            with suppress(RedisError):
                queued_rows.update({(context.team.name, reservation): 0})


def _prompt_spec(options: SubmitOptions, style: Style) -> PromptSpec | None:
    with spelling(spelling_of(style, SubmitOptions)):
        return options.prompt_spec()


def _with_team_limits(context: RequestContext, options: SubmitOptions) -> SubmitOptions:
    if "team" in options.model_fields_set and options.team != context.team.name:
        raise ApiError(403, "The key decides the team; leave `team` out.", "team")
    priority = options.priority or min(0, context.team.max_priority)
    _check_output_and_priority(context, options.output, priority)
    for name in options.given(MediaOptions.model_fields):
        message = f"The server's operator decides where images may come from; leave {option_name(name)} out."
        raise ApiError(403, message, name)
    return options.model_copy(update={"team": context.team.name, "priority": priority, **dict(context.service.media)})


def _check_output_and_priority(context: RequestContext, output: str | None, priority: int) -> None:
    if output is not None:
        raise ApiError(400, "The API writes to no address; leave out `output`, and download the results.", "output")
    if priority > context.team.max_priority:
        message = f"Your team's priority may be {context.team.max_priority} at most; lower it."
        raise ApiError(403, message, "priority", "priority_too_high")


def _sniff_file(context: RequestContext, file: TeamFile) -> Expectations:
    """Read the model and the endpoint that the first rows of a Batch file name."""
    head = []
    size = 0
    for blob in islice(read_blobs(context.store, file), _SNIFF_BLOBS):
        head.append(blob)
        size += len(blob)
        if size >= _SNIFF_BYTES:
            break
    with open_lines(LocalCopy(file.name, head)) as lines:
        return sniff(lines)


def _choose_model(context: RequestContext, name: str | None, must_know: bool) -> str:
    """Return the served model. It is empty for a Batch file that names none, so that the batch fails and says why."""
    if name:
        return context.model(name)
    served = set(context.service.models.values())
    if len(served) == 1:
        return served.pop()
    if must_know:
        raise ApiError(400, f"A table names no model; give one of {', '.join(context.service.models)}.", "model")
    return ""


def _adapters(context: RequestContext, model: str, options: SubmitOptions) -> list[str]:
    """Return the adapters that the job's rows may choose. By default, a Batch file's may choose any of the model's."""
    served = sorted(name for name in context.service.adapters if context.service.models[name] == model)
    if options.model in served:
        raise ApiError(400, f"`model` must be the base, {model}; each row chooses its adapter by its own.", "model")
    if unknown := next((name for name in options.adapters if name not in served), None):
        message = f"The adapter {unknown[:200]!r} is not served here; {model} has {', '.join(served) or 'none'}."
        raise ApiError(400, message, "adapters", "model_not_found")
    return options.adapters if options.adapters or not format_for_options(options).lines_are_requests else served


def _least_rows(file: TeamFile, options: SubmitOptions) -> int:
    rows = max(0, sum(part.least_rows for part in file.parts) - options.offset)
    return min(rows, options.limit or rows)


def _reserve(context: RequestContext, queued_rows: QueuedRows, job_id: str, rows: int) -> None:
    limit = context.team.max_queued_rows
    has_room, queued = queued_rows.reserve(context.team.name, job_id, rows, limit=limit)
    if not has_room:
        remedy = "split the input" if rows > limit else "wait for a batch to end, or cancel one"
        message = f"Your team may queue {limit:,} rows and has {queued:,}, which leaves no room for this; {remedy}."
        raise ApiError(429, message, code="queue_limit_exceeded")
