"""The worker registry: which workers there are, and which jobs each can take."""

from dataclasses import astuple, dataclass, fields
from typing import Any

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from warmbatch.fleet.redis import redis_keys
from warmbatch.jobs.records import JobRecord, ModelPin
from warmbatch.jobs.runner.fingerprint import Difference, ModelFingerprint, PinnedEngine
from warmbatch.models.published_weights import is_version

# A worker that failed or was lost stays listed for a day, unless 100 others have gone since.
_KEPT_SECONDS = 24 * 3600
_KEPT_WORKERS = 100


class WorkerFailure(Struct, frozen=True):
    at: float
    message: str


class WorkerInfo(Struct, frozen=True):
    """What a worker last said of itself. The state is starting, ready, stopped, failed or lost. Times are Redis's."""

    name: str
    fleet: str
    format: int
    model: str
    revision: str
    lease_seconds: float
    state: str = "starting"
    model_version: str = ""
    dtype: str = ""
    engine: str = ""
    variant: str = ""
    agreement: float | None = None
    device: str = ""
    started_at: float = 0.0
    seen_at: float = 0.0
    shards: int = 0
    rows: int = 0
    last_failure: WorkerFailure | None = None
    phase: str = ""  # The phase of its start-up, while it is starting or if it failed there.
    adapters: tuple[tuple[str, str], ...] = ()  # The name and the version of each adapter that rows may choose.
    follows_weights: bool = False
    weights: str = ""  # The published weights that it has now. `model_version` is what it started with.
    settings: str = ""  # The flags that change its answers.
    context: int | None = None  # Workers of format 4 and older give neither this nor `settings`.
    engines: tuple[PinnedEngine, ...] = ()  # With `--engine auto`, those that it could restart with.

    @property
    def pinned_engine(self) -> PinnedEngine:
        """What it runs. A worker that is starting says so only if it follows a job's pin."""
        return PinnedEngine(self.engine, self.settings)

    @property
    def is_alive(self) -> bool:
        return self.state in ("starting", "ready")


@dataclass(frozen=True)
class WorkerGroup:
    """The workers that serve one model alike. They share a queue, so none is offered a job that it cannot match."""

    model: str
    revision: str
    model_version: str
    dtype: str
    engine: str
    variant: str
    format: int
    adapters: tuple[tuple[str, str], ...] = ()
    follows_weights: bool = False
    settings: str = ""
    context: int | None = None

    @classmethod
    def of(cls, worker: WorkerInfo) -> "WorkerGroup":
        return cls(*(getattr(worker, each.name) for each in fields(cls)))

    def queue(self, fleet: str) -> str:
        identity = astuple(self)
        if self.context is None and not self.settings:  # Older workers know fewer fields, and must find their queue.
            identity = identity[:-2]
        return redis_keys.queue(fleet, self.model, xxhash.xxh32_hexdigest(msgspec.json.encode(identity)))

    def mismatch(self, job: JobRecord, pin: ModelPin | None) -> str | None:
        """Say why these workers cannot run the job, or return None if they can."""
        if job.format > self.format:
            return f"it has format {job.format} and the workers read up to {self.format}"
        if difference := self._difference_from_request(job, is_pinned=pin is not None) or self._difference_from(pin):
            return f"it needs {difference.subject} {difference.needed} and the workers have {difference.found}"
        for name in job.options.adapters:
            if name not in dict(self.adapters):
                return f"it needs the adapter {name} and the workers have none of that name"
        return None

    def _difference_from_request(self, job: JobRecord, is_pinned: bool) -> Difference | None:
        """Compare what the submitter asked for. Once the job is pinned, its revision has become a version."""
        if job.model != self.model:
            return Difference("the model", job.model, self.model)
        if job.options.dtype and job.options.dtype != self.dtype:
            return Difference("the dtype", job.options.dtype, self.dtype)
        revision = job.options.revision
        if is_pinned or revision is None or revision in (self.revision, self.model_version):
            return None
        if self.follows_weights and is_version(revision):
            return None
        return Difference("the revision", revision, self.revision)

    def _difference_from(self, pin: ModelPin | None) -> Difference | None:
        if pin is None:
            return None
        if pin.base_version and self.follows_weights:  # Then they can fetch the weights that the job began with.
            pin = replace(pin, model_version=pin.base_version)
        fingerprint = ModelFingerprint(
            model_version=self.model_version,
            dtype=self.dtype,
            engine=self.engine,
            variant=self.variant,
            settings=self.settings,
            adapters=dict(self.adapters),
            context=self.context,
        )
        return fingerprint.difference_from(pin)


def ready_groups(workers: list[WorkerInfo]) -> set[WorkerGroup]:
    return {WorkerGroup.of(worker) for worker in workers if worker.state == "ready"}


def why_unmatched(job: JobRecord, pin: ModelPin | None, groups: set[WorkerGroup]) -> str | None:
    """Say why no worker can run the job. Return None if one can, or if the job's model has no worker at all."""
    reasons = {group.mismatch(job, pin) for group in groups if group.model == job.model}
    return None if None in reasons else min(filter(None, reasons), default=None)


def post_worker(client: Any, worker: WorkerInfo) -> None:
    if worker.state == "stopped" and not worker.last_failure:
        client.hdel(redis_keys.WORKERS, worker.name)
    else:
        client.hset(redis_keys.WORKERS, worker.name, msgspec.json.encode(worker))


def read_workers(client: Any, fleet: str | None, now: float) -> list[WorkerInfo]:
    """Return the workers of one fleet, or of all. Live ones come first, and then those that have gone most recently."""
    posted = (msgspec.json.decode(value, type=WorkerInfo) for value in client.hvals(redis_keys.WORKERS))
    workers = [
        replace(worker, state="lost") if worker.is_alive and worker.seen_at + worker.lease_seconds < now else worker
        for worker in posted
        if fleet in (None, worker.fleet)
    ]
    return sorted(workers, key=lambda w: (not w.is_alive, 0 if w.is_alive else -w.seen_at, w.model, w.name))


def prune_workers(client: Any, workers: list[WorkerInfo], now: float) -> None:
    """Remove the workers that have been gone for long. `workers` is in the order that `read_workers` gives."""
    gone = [worker for worker in workers if not worker.is_alive]
    old = [
        worker.name
        for position, worker in enumerate(gone)
        if position >= _KEPT_WORKERS or worker.seen_at + _KEPT_SECONDS < now
    ]
    if old:
        client.hdel(redis_keys.WORKERS, *old)
