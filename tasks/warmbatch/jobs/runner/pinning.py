"""Ties a job to its first worker, so that all its rows are answered alike.

A retry shares its root's pin, but may have another context. So each job's context is a record of its own.
"""

from msgspec.structs import replace

from warmbatch.jobs.records import JobRecord, ModelPin
from warmbatch.jobs.runner.fingerprint import ModelFingerprint
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name
from warmbatch_worker.profile import WorkerProfile
from warmbatch_worker.record import Record


class _Context(Record, frozen=True):
    tokens: int


def read_pin(store: Store, job: JobRecord) -> ModelPin | None:
    """Return the job's pin with its context, which is None until a worker has begun this very job."""
    pin = records.read(store, keys.pin(job.root_id), ModelPin)
    return pin and replace(pin, context=read_context(store, job.id))


def require_pin(store: Store, job: JobRecord) -> ModelPin:
    return replace(records.require(store, keys.pin(job.root_id), ModelPin), context=read_context(store, job.id))


def read_context(store: Store, job_id: str) -> int | None:
    context = records.read(store, keys.context(job_id), _Context)
    return context.tokens if context else None


def pin_context(store: Store, job: JobRecord, tokens: int | None) -> int | None:
    """Store the job's context unless it has one, and return the one that stands."""
    return None if tokens is None else records.create_if_absent(store, keys.context(job.id), _Context(tokens)).tokens


def adopt_pin(store: Store, job: JobRecord, pin: ModelPin) -> None:
    """Give a job that has not begun the pin of another."""
    records.create_if_absent(store, keys.pin(job.root_id), replace(pin, context=None))
    pin_context(store, job, pin.context)


def pin_job(store: Store, job: JobRecord, profile: WorkerProfile, base_version: str = "") -> ModelPin:
    """Tie the job to the first worker, and refuse a worker that would answer differently."""
    own = ModelPin(
        model_version=profile.version,
        dtype=profile.dtype,
        engine=profile.engine,
        template_time=job.created_at,
        variant=profile.variant,
        dimensions=profile.dimensions,
        labels=profile.labels,
        has_reasoning=profile.has_reasoning,
        adapters={name: profile.adapters[name] for name in job.options.adapters},
        base_version=base_version,
        settings=profile.settings,
    )
    pin = records.create_if_absent(store, keys.pin(job.root_id), own)
    _check_matches(job, pin, profile)
    # Last, so that a worker which is refused has not decided it.
    pin = replace(pin, context=pin_context(store, job, profile.context))
    _check_matches(job, pin, profile)
    return pin


def _check_matches(job: JobRecord, pin: ModelPin, profile: WorkerProfile) -> None:
    if difference := ModelFingerprint.of(profile).difference_from(pin):
        raise Refused(
            f"Job {job.id} began with {difference.subject} {difference.needed} and this machine chose "
            f"{difference.found}; finish it on a machine like the first, or start afresh with "
            f"{option_name('no_reuse')} or in another {option_name('store')}."
        )
