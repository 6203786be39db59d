"""Reads and rewrites the Celery queues from which workers take shards."""

import json

from kombu.exceptions import KombuError
from redis import RedisError

from warmbatch.fleet.controller.dispatch import QueuedShard
from warmbatch.fleet.queues import RUN_SHARD, shard_app
from warmbatch.fleet.redis.state_cache import StateCache

_QUEUE_SECONDS = 60  # A queue expires this long after its last worker has gone.


class ShardQueues:
    """The queues of all worker groups. The methods raise `RedisError` when Redis fails."""

    def __init__(self, cache: StateCache) -> None:
        self._redis = cache.redis
        self._app = shard_app(cache.broker)
        self._last_written: dict[str, list[QueuedShard]] = {}

    def read(self, queue: str) -> list[QueuedShard]:
        """Return the shards in the queue, beginning with the next to be taken."""
        pipeline = self._redis.pipeline().llen(queue).lindex(queue, -1).lindex(queue, 0)
        length, first, last, _ = pipeline.expire(queue, _QUEUE_SECONDS).execute()
        if not length:
            return []
        # Normally the queue is the end of what we last wrote, and need not be read.
        rest = self._last_written.get(queue, [])[-length:]
        if len(rest) == length and rest[0] == _shard_in(first) and rest[-1] == _shard_in(last):
            return rest
        return [_shard_in(message) for message in reversed(self._redis.lrange(queue, 0, -1))]

    def write(self, queue: str, waiting: list[QueuedShard], wanted: list[QueuedShard]) -> None:
        """Make a queue that holds `waiting` hold `wanted`, by appending to it if that is enough."""
        self._last_written[queue] = wanted
        if wanted[: len(waiting)] != waiting:
            self._redis.delete(queue)
            waiting = []
        try:
            for job_id, shard in wanted[len(waiting) :]:
                self._app.send_task(RUN_SHARD, (job_id, shard), queue=queue, task_id=f"{job_id}/{shard}", declare=[])
        except (KombuError, OSError) as error:
            raise RedisError(str(error)) from error


def _shard_in(message: bytes) -> QueuedShard:
    job_id, _, shard = json.loads(message)["headers"]["id"].partition("/")
    return job_id, int(shard)
