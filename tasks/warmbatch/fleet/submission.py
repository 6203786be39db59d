"""Checks a submission and stores it as a job. Redis is asked for the time, and may fail after that."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import store_errors_refused
from warmbatch.fleet.options import RetryOptions, SubmitOptions
from warmbatch.fleet.redis.queued_rows import QueuedRows
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.formats.table.prompt_spec import PromptSpec
from warmbatch.jobs.create.idempotency import IdempotencyKey, confirm_job, open_job
from warmbatch.jobs.create.inputs import open_input, shard_input
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.create.retry import new_retry, retry_limits, shard_retry
from warmbatch.jobs.create.reuse import reusable_pin
from warmbatch.jobs.deletion import purge
from warmbatch.jobs.formats.base import JobFormat
from warmbatch.jobs.formats.given_rows import Rows, RowsFile
from warmbatch.jobs.formats.registry import format_for_options, format_of_job
from warmbatch.jobs.progress.status import final_status
from warmbatch.jobs.records import JobRecord, Manifest, ModelPin, StoredOptions, TokenLimits
from warmbatch.jobs.results.merged import RetryChain
from warmbatch.notes import collecting_notes
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import is_remote
from warmbatch.storage.overwrites import NamedPath, check_overwrites
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


def submit(
    store: Store, cache: StateCache, input: str | Rows, options: SubmitOptions, *, is_scheduled: bool = False
) -> JobRecord:
    """A schedule is the operator's, so its output may be anywhere. Any other must be in a bucket."""
    if not is_scheduled:
        _check_is_in_bucket(options.output)
    check_fleet_output(store, options.output, input, format_for_options(options))
    given = input if isinstance(input, str) else RowsFile(input)
    with collecting_notes(quietly=True), open_input(given, options, options.model) as source:
        if options.output:
            source.check_fits_output(options.output)
        if options.reuse:
            pin_to_reuse(store, options.reuse, options, source.model)
        job = submitted_job(
            options,
            now=cache.now(),
            input_name=source.name,
            model=source.model,
            input_digest=source.digest_with_images,
            prompt_spec=source.prompt_spec,
            endpoint=source.endpoint,
        )
        key = IdempotencyKey(options.idempotency_key) if options.idempotency_key else None
        return _store(store, cache, job, key, lambda job: shard_input(store, job, source))


def pin_to_reuse(store: Store, job_id: str, options: SubmitOptions, model: str | None) -> ModelPin:
    """Return the earlier job's pin, or refuse if a submission with these options may not reuse its rows."""
    return reusable_pin(
        store,
        job_id,
        options.team,
        model=model,
        dtype=options.dtype,
        revision=options.revision,
        adapters=options.adapters,
    )


def submitted_job(
    options: SubmitOptions,
    *,
    now: float,
    input_name: str,
    model: str,
    input_digest: str,
    prompt_spec: PromptSpec | None,
    endpoint: str,
) -> JobRecord:
    """Return the record of a new job that keeps those of the options which the fleet needs later."""
    return new_job(
        now=now,
        input_name=input_name,
        model=model,
        seed=options.seed,
        shard_rows=options.shard_rows,
        limits=TokenLimits(options.max_tokens),
        options=msgspec.convert(options, StoredOptions, from_attributes=True),
        input_digest=input_digest,
        prompt_spec=prompt_spec,
        endpoint=endpoint,
    )


def submit_retry(
    store: Store, cache: StateCache, parent: JobRecord, options: RetryOptions, key: IdempotencyKey | None = None
) -> JobRecord:
    if not (status := final_status(store, parent)):
        raise Refused(f"Job {parent.id} has not ended; wait for it or cancel it, then retry.")
    if options.cut_off and not options.max_tokens:
        raise Refused(f"Rows that were cut off need a new limit; add {option_name('max_tokens')}.")
    if options.max_tokens and not options.cut_off and not status.rows.failed:
        raise Refused(
            f"No row of job {parent.id} failed; to give those that were cut off more tokens, "
            f"add {option_name('cut_off')}."
        )
    RetryChain(store, parent)  # Refuses a job without rows.
    stored_options = replace(
        parent.options,
        max_failed=None,
        token_budget=None,
        priority=parent.options.priority if options.priority is None else options.priority,
        deadline=options.deadline or parent.options.deadline,
        output=options.output or parent.options.output,
    )
    _check_is_in_bucket(options.output)
    check_fleet_output(store, stored_options.output, parent.input_name, format_of_job(parent))
    limits = retry_limits(store, parent, TokenLimits(options.max_tokens))
    job = new_retry(store, parent, "length" if options.cut_off else "failed", limits, cache.now())
    job = replace(job, options=stored_options, window="" if options.deadline else job.window)
    return _store(store, cache, job, key, lambda job: shard_retry(store, job))


def _store(
    store: Store,
    cache: StateCache,
    new: JobRecord,
    key: IdempotencyKey | None,
    write_shards: Callable[[JobRecord], Manifest],
) -> JobRecord:
    with store_errors_refused():
        job = open_job(store, new, key)
    if not records.exists(store, keys.manifest(job.id)):
        with cache.sharding_lease(job.id):
            try:
                manifest = write_shards(job)
            except Refused:
                purge(store, job.id)
                raise
            confirm_job(store, job)
        with suppress(RedisError):
            QueuedRows(cache).update({(job.options.team, job.id): manifest.rows - manifest.reused.rows})
    with suppress(RedisError):
        cache.request_refresh(job.id)
    return job


def check_fleet_output(store: Store, output: str | None, input: str | Rows, job_format: JobFormat) -> None:
    if output is None:
        return
    is_visible = isinstance(input, str) and (is_remote(input) or not is_remote(output))
    reads = [NamedPath("the input", str(input))] if is_visible else []
    check_overwrites([NamedPath(option_name("output"), output)], reads, str(store))
    job_format.check_output(output)


def _check_is_in_bucket(output: str | None) -> None:
    if output is not None and not is_remote(output):
        raise Refused(f"The fleet cannot write {output} on this machine; give an s3:// address, or fetch the results.")
