"""What the processes of one fleet tell each other through Redis. All of it can be rebuilt from the store."""

import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmbatch.fleet.redis import leases, redis_keys
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.leases import Holder, LeaseManager
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.reports import ShardReport
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.result import RunningRows

# These name the leases that are not on a shard.
SHARDING_LEASE = "cutting"  # A submitter is storing the job's input.
BACKGROUND_LEASE = "chore"  # A controller runs a background task for the job.
LEADER_LEASE = "lead"

# These name the other fields of the hashes. Processes of other releases read them, so they never change.
_PROGRESS = "tally"
_REPORT = "news:"  # A shard's number follows.
_GIVE_UP_AT = "give-up-at"
_ERROR = "setback"
_REFRESH = "bell"
_AWAITED = "awaited"

_ERROR_SECONDS = 30.0  # A worker's error is reported for this long.
_SIGNAL_SECONDS = 60  # A request to the controller is kept for this long.


class _FleetRecord(Record, frozen=True):
    format: int
    id: str


def find_fleet_id(store: Store) -> str | None:
    fleet = records.read(store, keys.FLEET, _FleetRecord)
    return fleet.id if fleet else None


def find_or_create_fleet_id(store: Store) -> str:
    """Return the id that all processes with this store put into their Redis keys."""
    if fleet_id := find_fleet_id(store):
        return fleet_id
    return records.create_if_absent(store, keys.FLEET, _FleetRecord(FORMAT, secrets.token_hex(4))).id


@dataclass
class CachedJob:
    """What Redis holds about one job."""

    progress: JobProgress | None = None  # It includes the reports that workers have posted since it was written.
    spent_reports: list[int] = field(default_factory=list)  # These shards are finished, so their reports can go.
    holders: dict[str, Holder] = field(default_factory=dict)  # It has every lease by name, expired ones too.
    give_up_at: float | None = None  # It is set while no worker matches the job.
    last_error: tuple[float, str] = (0.0, "")  # These are the time and the message.

    def recent_error(self, now: float) -> str | None:
        """Return the error that a worker has just had with this job, if there is one."""
        at, message = self.last_error
        return message if now < at + _ERROR_SECONDS else None

    def is_held(self, name: str, now: float) -> bool:
        return name in self.holders and self.holders[name].until > now

    def running_shards(self, now: float) -> set[int]:
        return {int(name) for name in self.holders if name.isdecimal() and self.is_held(name, now)}

    def running_rows(self, now: float) -> RunningRows:
        reports = self.progress.partial if self.progress else {}
        return sum((reports[shard].running for shard in self.running_shards(now) & reports.keys()), RunningRows())

    def free_shards(self, now: float) -> Iterator[int]:
        """Yield the unfinished shards that no worker holds."""
        unfinished = self.progress.unfinished_shards() if self.progress else ()
        return (shard for shard in unfinished if not self.is_held(str(shard), now))


class StateCache:
    """The state that one fleet keeps in Redis. The methods raise `RedisError` when Redis fails."""

    def __init__(self, broker: Broker, fleet: str, submit_lease_seconds: float) -> None:
        self.broker = broker
        self.fleet = fleet
        self.redis: Any = broker.client()
        self.controller_key = redis_keys.controller(fleet)
        self._submit_lease_seconds = submit_lease_seconds

    def job_key(self, job_id: str) -> str:
        return redis_keys.job(self.fleet, job_id)

    def now(self) -> float:
        """Return Redis's time, which is the fleet's one clock."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def request_refresh(self, job_id: str | None = None) -> None:
        """Have the controller list the workers, runs and schedules now, and read again a job that has changed."""
        key = self.controller_key
        pipeline = self.redis.pipeline().hincrby(key, _REFRESH).expire(key, _SIGNAL_SECONDS)
        if job_id:
            changed = redis_keys.changed_jobs(self.fleet)
            pipeline.sadd(changed, job_id).expire(changed, _SIGNAL_SECONDS)
        pipeline.execute()
        self.wake_controller()

    def take_changed_jobs(self, count: int) -> list[str]:
        return [job_id.decode() for job_id in self.redis.spop(redis_keys.changed_jobs(self.fleet), count)]

    def refresh_requests(self) -> int:
        """Return a number that changes whenever a refresh is requested."""
        return int(self.redis.hget(self.controller_key, _REFRESH) or 0)

    def wake_controller(self) -> None:
        """Have the controller reconcile now, instead of within a second."""
        key = redis_keys.wakeup(self.fleet)
        self.redis.pipeline().lpush(key, 0).ltrim(key, 0, 0).expire(key, _SIGNAL_SECONDS).execute()

    def wait_for_wakeup(self, seconds: float) -> None:
        self.redis.blpop([redis_keys.wakeup(self.fleet)], seconds)

    def has_controller(self, now: float) -> bool:
        leader = self.redis.hget(self.controller_key, leases.PREFIX + LEADER_LEASE)
        return leader is not None and Holder.parse(leader).until > now

    def sharding_lease(self, job_id: str) -> AbstractContextManager[None]:
        """Show the controller that the job's input is being stored, so that it does not take the job for abandoned."""
        return LeaseManager(self.redis, self._submit_lease_seconds).holding(self.job_key(job_id), SHARDING_LEASE)

    def read_jobs(self, job_ids: Iterable[str]) -> list[CachedJob]:
        pipeline = self.redis.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.hgetall(self.job_key(job_id))
        return [_parse_job(fields) for fields in pipeline.execute()]

    def has_progress(self, job_id: str) -> bool:
        return bool(self.redis.hexists(self.job_key(job_id), _PROGRESS))

    def post_report(self, job_id: str, shard: int, report: ShardReport) -> None:
        self._post(job_id, f"{_REPORT}{shard}", records.encode(report))

    def post_progress(self, job_id: str, progress: JobProgress, spent_reports: Iterable[int] = ()) -> None:
        """Write the job's progress, and delete the shard reports that it has absorbed.

        Overwriting newer progress does no harm: the shards that this one lacks are queued again, and report again.
        """
        key = self.job_key(job_id)
        pipeline = self.redis.pipeline()
        pipeline.hset(key, _PROGRESS, msgspec.json.encode((f"{progress.unfinished_mask:x}", progress.finished)))
        for shard, report in progress.partial.items():
            pipeline.hsetnx(key, f"{_REPORT}{shard}", records.encode(report))
        for shard in spent_reports:
            pipeline.hdel(key, f"{_REPORT}{shard}")
        pipeline.expire(key, leases.KEY_SECONDS).execute()

    def post_give_up_at(self, job_id: str, time: float | None) -> None:
        if time is None:
            self.redis.hdel(self.job_key(job_id), _GIVE_UP_AT)
        else:
            self._post(job_id, _GIVE_UP_AT, time)

    def post_error(self, job_id: str, message: str) -> None:
        self._post(job_id, _ERROR, msgspec.json.encode((self.now(), message)))

    def post_awaited_job(self, run_id: str, job_id: str) -> None:
        self._post(run_id, _AWAITED, job_id.encode())

    def awaited_job(self, run_id: str) -> str:
        """Return the job for which a recipe's run was last seen to wait, or "" if that is not known."""
        return str((self.redis.hget(self.job_key(run_id), _AWAITED) or b"").decode())

    def keep(self, job_ids: Iterable[str]) -> None:
        """Put off the expiry of what Redis holds about these jobs."""
        pipeline = self.redis.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.expire(self.job_key(job_id), leases.KEY_SECONDS)
        pipeline.execute()

    def revoke(self, job_id: str, shards: Iterable[int]) -> None:
        """Delete these shards' leases. Their holders notice the gap, and read the job's flags from the store."""
        if fields := [f"{leases.PREFIX}{shard}" for shard in shards]:
            self.redis.hdel(self.job_key(job_id), *fields)

    def forget(self, job_id: str) -> None:
        self.redis.delete(self.job_key(job_id))

    def _post(self, job_id: str, name: str, value: bytes | float) -> None:
        key = self.job_key(job_id)
        self.redis.pipeline().hset(key, name, value).expire(key, leases.KEY_SECONDS).execute()


def _parse_job(raw_fields: dict[bytes, bytes]) -> CachedJob:
    fields = {name.decode(): value for name, value in raw_fields.items()}
    cached = CachedJob()
    reports = {}
    for name, value in fields.items():
        if name.startswith(leases.PREFIX):
            cached.holders[name.removeprefix(leases.PREFIX)] = Holder.parse(value)
        elif name.startswith(_REPORT):
            reports[int(name.removeprefix(_REPORT))] = msgspec.json.decode(value, type=ShardReport)
        elif name == _GIVE_UP_AT:
            cached.give_up_at = float(value)
        elif name == _ERROR:
            cached.last_error = msgspec.json.decode(value, type=tuple[float, str])
    if _PROGRESS in fields:
        mask, finished = msgspec.json.decode(fields[_PROGRESS], type=tuple[str, ResultSummary])
        cached.progress = JobProgress(unfinished_mask=int(mask, 16), finished=finished)
        for shard, report in reports.items():
            cached.progress.add(shard, report)
        cached.spent_reports = [shard for shard in reports if shard not in cached.progress.partial]
    return cached
