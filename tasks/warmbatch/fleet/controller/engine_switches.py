"""Decides which workers restart with another engine, so that a job which is pinned to that engine goes on.

Only a worker with `--engine auto` can. A switch costs a warm-up, so a busy worker is taken only for a job that has
no worker at all, and never from a job that ranks higher and has no other. The ranks are fixed, so no worker is
handed back and forth.
"""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from warmbatch.fleet.redis.registry import WorkerGroup, WorkerInfo
from warmbatch.jobs.records import JobRecord, ModelPin
from warmbatch.jobs.runner.fingerprint import PinnedEngine
from warmbatch_worker.config.fingerprint import without_calibration

_SHARDS_PER_WORKER = 4  # An idle worker joins a job that has more than this many left for each of its workers.


class OpenJob(NamedTuple):
    record: JobRecord
    pin: ModelPin | None
    shards: int  # Those that are unfinished.


def plan_switches(jobs: list[OpenJob], workers: list[WorkerInfo]) -> dict[str, PinnedEngine]:
    """Return the engine that each worker should restart with, by the worker's name. Most are left out."""
    switches: dict[str, PinnedEngine] = {}
    alive = [worker for worker in workers if worker.is_alive]
    for model in {worker.model for worker in alive if worker.engines}:
        own_jobs = sorted((job for job in jobs if job.record.model == model), key=lambda job: job.record.rank)
        own_workers = [worker for worker in alive if worker.model == model]
        if any(job.pin and not worker.pinned_engine.matches(job.pin) for job in own_jobs for worker in own_workers):
            switches |= _plan_for_model(own_jobs, own_workers)
    return switches


def will_be_served(job: JobRecord, pin: ModelPin | None, workers: list[WorkerInfo]) -> bool:
    """Return whether a worker is starting with the job's pinned engine, or would match the job if it switched."""
    if pin is None:
        return False
    return any(
        _serves(worker, worker.pinned_engine, job, pin) if worker.state == "starting" else _switch_for(worker, job, pin)
        for worker in workers
        if worker.is_alive
    )


def _plan_for_model(jobs: list[OpenJob], workers: list[WorkerInfo]) -> dict[str, PinnedEngine]:
    """The jobs are in the order of their ranks, and are known by their places in it."""

    def places_served(worker: WorkerInfo, engine: PinnedEngine) -> set[int]:
        return {place for place, job in enumerate(jobs) if _serves(worker, engine, job.record, job.pin)}

    served = {worker.name: places_served(worker, worker.pinned_engine) for worker in workers}
    staff = Counter(place for places in served.values() for place in places)

    def first_left_alone(worker: WorkerInfo) -> int:
        """Return the first place of a pinned job that has no other worker, or the place after the last job."""
        return min((place for place in served[worker.name] if jobs[place].pin and staff[place] == 1), default=len(jobs))

    switches: dict[str, PinnedEngine] = {}
    for place, (job, pin, shards) in enumerate(jobs):
        if pin is None or staff[place] * _SHARDS_PER_WORKER >= shards:
            continue
        free = [worker for worker in workers if worker.state == "ready" and worker.name not in switches]
        for worker in sorted(free, key=lambda each: (bool(served[each.name]), -first_left_alone(each), each.name)):
            if served[worker.name]:
                is_wanted = staff[place] == 0 and first_left_alone(worker) > place
            else:
                is_wanted = staff[place] * _SHARDS_PER_WORKER < shards
            if is_wanted and (engine := _switch_for(worker, job, pin)):
                switches[worker.name] = engine
                staff.subtract(served[worker.name])
                served[worker.name] = places_served(worker, engine)
                staff.update(served[worker.name])
    return switches


def _switch_for(worker: WorkerInfo, job: JobRecord, pin: ModelPin) -> PinnedEngine | None:
    if worker.pinned_engine.matches(pin):
        return None
    return next((engine for engine in worker.engines if _serves(worker, engine, job, pin)), None)


def _serves(worker: WorkerInfo, engine: PinnedEngine, job: JobRecord, pin: ModelPin | None) -> bool:
    """Return whether the worker matches the job when it runs that engine, as far as can be known beforehand."""
    if worker.state == "starting":
        is_same_model = worker.model == job.model
        return pin is not None and is_same_model and pin.began_with(worker.model_version) and engine.matches(pin)
    group = replace(WorkerGroup.of(worker), engine=engine.engine, settings=engine.settings)
    # Each engine has FP8 measurements of its own, whose key only a start with that engine shows.
    if pin and worker.engines and without_calibration(pin.variant) == without_calibration(group.variant):
        group = replace(group, variant=pin.variant)
    return group.mismatch(job, pin) is None
