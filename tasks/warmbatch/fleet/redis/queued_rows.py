"""Each team's unfinished rows. Checking the limit and taking the room is one step, so no two jobs get the same room.

Submitters add their jobs. The leader keeps the numbers true, and rebuilds them if Redis has lost them.
"""

from collections.abc import Mapping

from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.state_cache import StateCache

# The hash has each team's total under TEAM, and each job's rows under TEAM/JOB. A limit below 0 is none.
_SET = """
local team, job, rows, limit = ARGV[1], ARGV[1] .. '/' .. ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local others = (redis.call('HGET', KEYS[1], team) or 0) - (redis.call('HGET', KEYS[1], job) or 0)
if limit >= 0 and others + math.max(1, rows) > limit then return {0, others} end
for field, count in pairs({[job] = rows, [team] = others + rows}) do
    if count > 0 then redis.call('HSET', KEYS[1], field, string.format('%.0f', count))
    else redis.call('HDEL', KEYS[1], field) end
end
return {1, others}
"""

TeamJob = tuple[str, str]


class QueuedRows:
    def __init__(self, cache: StateCache) -> None:
        self._redis = cache.redis
        self._key = redis_keys.queued_rows(cache.fleet)
        self._set = cache.redis.register_script(_SET)

    def of_team(self, team: str) -> int:
        return int(self._redis.hget(self._key, team) or 0)

    def of_jobs(self) -> dict[TeamJob, int]:
        fields = ((name.decode().partition("/"), rows) for name, rows in self._redis.hgetall(self._key).items())
        return {(team, job_id): int(rows) for (team, _, job_id), rows in fields if job_id}

    def reserve(self, team: str, job_id: str, rows: int, *, limit: int) -> tuple[bool, int]:
        """Count the job's rows if they fit. Return whether they do, and how many the team's other jobs have."""
        has_room, others = self._set([self._key], [team, job_id, rows, limit])
        return bool(has_room), others

    def update(self, rows_by_job: Mapping[TeamJob, int]) -> None:
        if rows_by_job:
            pipeline = self._redis.pipeline(transaction=False)
            for (team, job_id), rows in rows_by_job.items():
                self._set([self._key], [team, job_id, rows, -1], pipeline)
            pipeline.execute()
