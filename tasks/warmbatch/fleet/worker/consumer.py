"""The worker's Celery task. It starts a shard on a thread, and returns once the engine has room for another."""

import threading
import time
from functools import lru_cache, partial

import msgspec
from msgspec.structs import replace
from redis import RedisError

from warmbatch.errors import StoreError, safe_message
from warmbatch.fleet.events import log_event, log_warning
from warmbatch.fleet.process import within
from warmbatch.fleet.redis.leases import Lease, LeaseManager
from warmbatch.fleet.redis.registry import WorkerGroup
from warmbatch.fleet.worker.shard_task import ShardTask, WorkerContext, back_off, fail_job, store_failed
from warmbatch.fleet.worker.weight_updates import UnusableWeights, WeightUpdater
from warmbatch.jobs import flags
from warmbatch.jobs.deletion import purge_if_deleted
from warmbatch.jobs.records import JobRecord, JobStart, Manifest, ModelPin, check_job_id, read_job
from warmbatch.jobs.runner.isolation import Attempt, read_attempts, record_attempt
from warmbatch.jobs.runner.open_shards import OpenShards
from warmbatch.jobs.runner.pinning import pin_job, read_pin
from warmbatch.jobs.runner.shard_runner import PinnedJob
from warmbatch.models.published_weights import is_version
from warmbatch.storage import keys, records
from warmbatch.storage.archives import has_files
from warmbatch_worker.checkpoints.source import Models
from warmbatch_worker.errors import Refused


class _Stopping(Exception):
    """The worker began to stop while it waited to take new weights."""


class ShardConsumer:
    def __init__(
        self,
        context: WorkerContext,
        lease_manager: LeaseManager,
        group: WorkerGroup,
        updater: WeightUpdater | None = None,
    ) -> None:
        self._context = context
        self._lease_manager = lease_manager
        self._group = group
        self._updater = updater
        self._open_shards = OpenShards[ShardTask](context.worker)
        self._join = lru_cache(64)(self._join_job)

    @property
    def open_shards(self) -> int:
        return len(self._open_shards.tasks)

    def take(self, _task_id: str, job_id: str, shard: int) -> None:
        """Handle one message. Dropping it is safe, because it comes again for as long as its shard needs a worker."""
        context = self._context
        lease = None
        try:
            check_job_id(job_id)
            if not context.worker.is_stopping:
                note = msgspec.json.encode(Attempt(context.identity.worker))
                lease = self._lease_manager.take(context.cache.job_key(job_id), f"{shard:d}", note)
            if lease and self._begin(job_id, shard, lease):
                lease = None  # The shard's task releases it.
        except UnusableWeights as error:  # Another worker could load them, so the fault is this one's.
            back_off(context, job_id, str(error))
        except _Stopping:
            pass
        except Refused as refusal:
            log_event("job_left_alone", f"Leaving a job alone: {refusal}")
        except StoreError as error:
            store_failed(context, job_id, error)
        except RedisError:
            pass  # The heartbeat reports it.
        except Exception as error:
            log_warning("message_dropped", f"Dropped a message: {safe_message(error)}")
        if lease and not lease.release():
            purge_if_deleted(context.store, job_id)
        self._wait_for_room()

    def hand_back(self, cause: str | None, seconds: float) -> None:
        """Give the shards `seconds` to store their finished rows, and release them. Stop the worker first."""
        self._open_shards.wait_until_idle(seconds)
        within(1.0, *(partial(task.close, cause) for task in self._open_shards.tasks))
        within(1.0, self._lease_manager.release_all)  # A shard that had not begun may have a lease too.

    def _begin(self, job_id: str, shard: int, lease: Lease) -> bool:
        """Start the shard on a thread, and return whether it has started."""
        store = self._context.store
        if not flags.may_run(flags.of_job(store, job_id)):
            return False
        job = self._join(job_id)
        self._take_weights(job.record, job.pin)
        if previous := lease.predecessor:
            lost = replace(msgspec.json.decode(previous.note, type=Attempt), at=time.time())
            record_attempt(store, job_id, shard, previous.token, lost)
            message = f"Job {job_id}, shard {shard}: running it again, since the lease of {lost.worker} has expired."
            log_warning("shard_repeated", message, job=job_id, shard=shard, lost_worker=lost.worker)
        task = ShardTask(self._context, job, shard, lease)
        return self._open_shards.start(task, read_attempts(store, job_id, shard))

    def _join_job(self, job_id: str) -> PinnedJob:
        """Read the job, check that this worker matches it, and pin it to this worker's model if it has no pin."""
        context = self._context
        job = read_job(context.store, job_id)
        pin = read_pin(context.store, job)
        if reason := self._group.mismatch(job, pin):
            raise Refused(f"Job {job_id} does not match: {reason}.")
        manifest = records.require(context.store, keys.manifest(job_id), Manifest)
        self._take_weights(job, pin)
        pin = pin_job(context.store, job, context.worker.profile, self._updater.base_version if self._updater else "")
        records.write(context.store, keys.start(job_id), JobStart(context.cache.now(), context.worker.profile))
        return PinnedJob(job, manifest, pin)

    def _take_weights(self, job: JobRecord, pin: ModelPin | None) -> None:
        """Load the weights that the job began with, or else those that it asks for, or else the newest."""
        if (updater := self._updater) is None:
            return
        if not pin and not job.options.revision:
            updater.take_newest(self._swap)
            return
        version = pin.model_version if pin else job.options.revision or ""
        try:
            updater.take(version if is_version(version) else updater.base_version, self._swap)
        except UnusableWeights as error:
            if pin and (not is_version(version) or has_files(self._context.store, keys.weights(job.model, version))):
                raise
            fail_job(self._context, job.id, str(error))
            raise Refused(str(error)) from error

    def _swap(self, models: Models) -> None:
        worker = self._context.worker
        worker.swapper.check(models)
        self._open_shards.wait_until_idle()
        if not worker.run_between_steps(partial(worker.swap_weights, models)):
            raise _Stopping
        self._context.identity = replace(self._context.identity, model_version=models.main.version)

    def _wait_for_room(self) -> None:
        self._open_shards.wait_for_room()
        time.sleep(max(0.0, self._context.back_off_until - time.monotonic()))
        if self._context.worker.is_stopping:
            threading.Event().wait()  # This blocks until the process ends, so that it takes no other message.
