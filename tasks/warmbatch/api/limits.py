"""The limits on a team's rate of requests and on its stored bytes."""

import math
import time
from contextlib import suppress

from redis import RedisError

from warmbatch.api.auth import Team
from warmbatch.api.errors import ApiError
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.redis import redis_keys
from warmbatch.teams.stored_bytes import measure_stored_bytes

_MEASURED_SECONDS = 300


class TooManyRequests(ApiError):
    def __init__(self, team: Team, wait: float) -> None:
        message = f"Your team may make {team.max_requests_per_minute:,} requests a minute; make them more slowly."
        super().__init__(429, message, code="rate_limit_exceeded")
        self.headers = {"Retry-After": str(math.ceil(wait)), "x-should-retry": "true"}


class RateLimiter:
    """A token bucket for each team, which holds a minute's requests. Only the event loop's thread may use it."""

    def __init__(self) -> None:
        self._buckets: dict[str, tuple[float, float]] = {}  # The requests left, and when that was.

    def admit(self, team: Team) -> None:
        capacity = team.max_requests_per_minute
        now = time.monotonic()
        left, at = self._buckets.get(team.name, (capacity, now))
        left = min(capacity, left + (now - at) * capacity / 60)
        if left < 1:
            raise TooManyRequests(team, wait=(1 - left) * 60 / capacity)
        self._buckets[team.name] = left - 1, now


class StorageQuota:
    """Redis has the team's bytes as last measured, and those uploaded since. Without Redis, nothing is refused."""

    def __init__(self, connection: Connection, team: Team) -> None:
        self._connection = connection
        self._team = team

    def stored_bytes(self) -> int:
        return self._add(0)

    def check(self, more: int = 0) -> None:
        """Refuse a request if so many more bytes would pass the limit."""
        with suppress(RedisError):
            self._check_fits(self._add(0), more)

    def take(self, more: int) -> None:
        """Count bytes that are about to be stored, or refuse them."""
        with suppress(RedisError):
            if self._check_fits(self._add(more) - more, more):
                self._add(more)

    def _check_fits(self, stored: int, more: int) -> bool:
        """Measure again before refusing, since files may have been deleted. Return whether that was needed."""
        limit = self._team.max_stored_bytes
        if stored + more <= limit:
            return False
        if (stored := self._add(0, measure=True)) + more > limit:
            raise ApiError(
                413,
                f"Your team may store {limit:,} bytes and has {stored:,}, which leaves no room for this; delete files "
                "or batches.",
                code="storage_limit_exceeded",
            )
        return True

    def _add(self, more: int, *, measure: bool = False) -> int:
        cache = self._connection.cache
        assert cache
        key = redis_keys.stored_bytes(cache.fleet, self._team.name)
        if measure or cache.redis.ttl(key) < 0:
            cache.redis.set(key, measure_stored_bytes(self._connection.store, self._team.name), ex=_MEASURED_SECONDS)
        return int(cache.redis.incrby(key, more))
