"""What the processes of one fleet tell each other through Redis. Its methods raise `redis.RedisError`."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from warmbatch.fleet.redis import leases, redis_keys
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.redis.leases import Holder
from warmbatch.jobs.progress.job_progress import JobProgress
from warmbatch.jobs.progress.reports import ShardReport
from warmbatch.jobs.progress.summary import ResultSummary
from warmbatch.jobs.records import FORMAT
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record

# Leases that are not on a shard.
CUTTING = "cutting"
BACKGROUND_LEASE = "chore"
LEADER_LEASE = "lead"

_PROGRESS, _REPORT, _GIVE_UP_AT, _ERROR, _REFRESH = "tally", "news:", "give-up-at", "setback", "bell"
_ERROR_SECONDS = 30.0


class _Fleet(Record, frozen=True):
    format: int
    id: str


def find_fleet(store: Store) -> str | None:
    fleet = records.read(store, keys.FLEET, _Fleet)
    return fleet.id if fleet else None


def find_or_create_fleet_id(store: Store) -> str:
    """The id by which all who use this store know each other."""
    return find_fleet(store) or records.create_if_absent(store, keys.FLEET, _Fleet(FORMAT, secrets.token_hex(4))).id


@dataclass
class CachedJob:
    progress: JobProgress | None = None
    spent_reports: list[int] = field(default_factory=list)  # Finished shards whose own report is still in Redis.
    holders: dict[str, Holder] = field(default_factory=dict)  # Of its leases, expired ones too.
    give_up_at: float | None = None  # Set while no worker matches.
    last_error: tuple[float, str] = (0.0, "")

    def recent_error(self, now: float) -> str | None:
        """What the store has just said to a worker about this job."""
        at, message = self.last_error
        return message if now < at + _ERROR_SECONDS else None

    def is_held(self, name: str, now: float) -> bool:
        return name in self.holders and self.holders[name].until > now

    def running_shards(self, now: float) -> set[int]:
        return {int(name) for name in self.holders if name.isdecimal() and self.is_held(name, now)}

    def free_shards(self, now: float) -> Iterator[int]:
        unfinished = self.progress.unfinished_shards() if self.progress else ()
        return (shard for shard in unfinished if not self.is_held(str(shard), now))


class StateCache:
    def __init__(self, broker: Broker, fleet: str) -> None:
        self.broker, self.fleet = broker, fleet
        self.redis: Any = broker.client()
        self.controller_key = redis_keys.controller(fleet)

    def job_key(self, job_id: str) -> str:
        return redis_keys.job(self.fleet, job_id)

    def now(self) -> float:
        """The fleet's one clock."""
        seconds, microseconds = self.redis.time()
        return float(seconds + microseconds / 1e6)

    def ring(self) -> None:
        """Have the controller look at the store and the workers now, instead of within seconds."""
        self.redis.pipeline().hincrby(self.controller_key, _REFRESH).expire(self.controller_key, 60).execute()
        self.wake_controller()

    def wake_controller(self) -> None:
        """Have the controller make a pass now, instead of within a second."""
        key = redis_keys.wakeup(self.fleet)
        self.redis.pipeline().lpush(key, 0).ltrim(key, 0, 0).expire(key, 60).execute()

    def wait_for_wakeup(self, seconds: float) -> None:
        self.redis.blpop([redis_keys.wakeup(self.fleet)], seconds)

    def refresh_requests(self) -> int:
        return int(self.redis.hget(self.controller_key, _REFRESH) or 0)

    def has_controller(self, now: float) -> bool:
        leader_lease = self.redis.hget(self.controller_key, leases.PREFIX + LEADER_LEASE)
        return leader_lease is not None and Holder.parse(leader_lease).until > now

    def read_jobs(self, job_ids: Iterable[str]) -> list[CachedJob]:
        pipeline = self.redis.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.hgetall(self.job_key(job_id))
        return [_parse(fields) for fields in pipeline.execute()]

    def has_progress(self, job_id: str) -> bool:
        return bool(self.redis.hexists(self.job_key(job_id), _PROGRESS))

    def post_report(self, job_id: str, shard: int, report: ShardReport) -> None:
        self._post(job_id, f"{_REPORT}{shard}", records.encode(report))

    def post_progress(self, job_id: str, progress: JobProgress, spent_reports: Iterable[int] = ()) -> None:
        """One that overwrites a better one is still true: the shards that it lacks are queued and report again."""
        key, pipeline = self.job_key(job_id), self.redis.pipeline()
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

    def keep(self, job_ids: Iterable[str]) -> None:
        """Put off the expiry of these jobs' hints."""
        pipeline = self.redis.pipeline(transaction=False)
        for job_id in job_ids:
            pipeline.expire(self.job_key(job_id), leases.KEY_SECONDS)
        pipeline.execute()

    def revoke(self, job_id: str, shards: Iterable[int]) -> None:
        """The holders of these leases will notice the gap, and ask the store what is wanted of them."""
        if fields := [f"{leases.PREFIX}{shard}" for shard in shards]:
            self.redis.hdel(self.job_key(job_id), *fields)

    def forget(self, job_id: str) -> None:
        self.redis.delete(self.job_key(job_id))

    def _post(self, job_id: str, name: str, value: bytes | float) -> None:
        key = self.job_key(job_id)
        self.redis.pipeline().hset(key, name, value).expire(key, leases.KEY_SECONDS).execute()


def _parse(fields: dict[bytes, bytes]) -> CachedJob:
    cached, reports = CachedJob(), {}
    for name, value in ((name.decode(), value) for name, value in fields.items()):
        if name.startswith(leases.PREFIX):
            cached.holders[name.removeprefix(leases.PREFIX)] = Holder.parse(value)
        elif name.startswith(_REPORT):
            reports[int(name.removeprefix(_REPORT))] = msgspec.json.decode(value, type=ShardReport)
        elif name == _GIVE_UP_AT:
            cached.give_up_at = float(value)
        elif name == _ERROR:
            cached.last_error = msgspec.json.decode(value, type=tuple[float, str])
    if counted := fields.get(_PROGRESS.encode()):
        unfinished, finished = msgspec.json.decode(counted, type=tuple[str, ResultSummary])
        cached.progress = JobProgress(unfinished_mask=int(unfinished, 16), finished=finished)
        for shard, report in reports.items():
            cached.progress.add(shard, report)
        cached.spent_reports = [shard for shard in reports if shard not in cached.progress.partial]
    return cached
