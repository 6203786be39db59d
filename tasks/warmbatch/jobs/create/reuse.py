"""Gives a new job the results that earlier ones have for the same requests."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from warmbatch.jobs.chunks import ChunkLog
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.create.known_results import known_results
from warmbatch.jobs.records import FORMAT, JobRecord, ModelPin, check_job_id, read_job
from warmbatch.jobs.runner.pinning import pin_context, require_pin
from warmbatch.jobs.shards import read_shard
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.errors import Refused
from warmbatch_worker.options import option_name


class EarlierJobs(NamedTuple):
    store: Store
    jobs: list[JobRecord]


def reusable_pin(
    store: Store,
    earlier_id: str,
    team: str,
    *,
    model: str | None = None,
    version: str | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    adapters: Collection[str] = (),
) -> ModelPin:
    """Return the earlier job's pin, or refuse a job whose answers differ from what the new one is known to ask for."""
    check_job_id(earlier_id)
    earlier = read_job(store, earlier_id)
    _check_team(earlier, team)
    pin = records.read(store, keys.pin(earlier.root_id), ModelPin)
    if not pin:
        raise Refused(f"Job {earlier_id} has no results yet; give {option_name('reuse')} a job that has.")
    if pin.engine != "encoder" and read_job(store, earlier.root_id).format < FORMAT:
        raise Refused(f"An earlier release answered job {earlier_id}; leave out {option_name('reuse')}.")
    earlier_revision = revision if revision == pin.model_version else earlier.options.revision or "main"
    comparisons = {
        "model": (earlier.model, model),
        "version": (pin.model_version, version),
        "dtype": (pin.dtype, dtype),
        "revision": (earlier_revision, revision),
        "adapters": (sorted(pin.adapters), sorted(adapters)),
    }
    for name, (had, wanted) in comparisons.items():
        if wanted not in (None, had):
            raise Refused(
                f"Job {earlier_id} had the {name} {had} and this one has {wanted}, so their answers would not be "
                f"comparable; leave out {option_name('reuse')}."
            )
    return pin


def reuse_results(store: Store, job: JobRecord, earlier: EarlierJobs, shards: int) -> Counters:
    """Store the known results as the job's first chunks. With any, it takes the first earlier job's pin too.

    So only a worker that answers alike adds the other rows.
    """
    counters = Counters()
    for each in earlier.jobs:
        _check_team(each, job.options.team)
    if earlier.jobs:
        _copy_results(store, job, earlier, shards)
    if records.exists(store, keys.pin(job.id)):  # An attempt that was cut short may have stored some too.
        for shard in range(shards):
            counters += ChunkLog(store, job.id, shard).counters
    return counters


def _check_team(earlier: JobRecord, team: str) -> None:
    if earlier.options.team != team:
        raise Refused(
            f"Job {earlier.id} belongs to another team than {team}; give {option_name('reuse')} one of its own jobs."
        )


def _copy_results(store: Store, job: JobRecord, earlier: EarlierJobs, shards: int) -> None:
    pin = require_pin(earlier.store, earlier.jobs[0])
    shared_part = replace(pin, context=None)
    if records.read(store, keys.pin(job.id), ModelPin) not in (None, shared_part):
        return
    with known_results(earlier.store, earlier.jobs, pin, job.limits) as known:
        for shard in range(shards):
            found = ((row.index, known.find(row)) for row in read_shard(store, job.id, shard))
            if results := {index: result for index, result in found if result}:
                if records.create_if_absent(store, keys.pin(job.id), shared_part) != shared_part:
                    return
                if known.needs_context:
                    pin_context(store, job, pin.context)
                ChunkLog(store, job.id, shard).append(dict(results))
