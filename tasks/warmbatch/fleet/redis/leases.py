"""Leases, on Redis's clock. They save work: two holders of one are harmless, since every write is create-only."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import redis

LEASE_SECONDS = 20.0
RENEWALS = 5  # In the time that a lease lasts.
PREFIX = "lease:"  # A lease is a field of a hash: "MILLISECOND_OF_EXPIRY TOKEN NOTE".
KEY_SECONDS = 3600  # A hash that nobody touches goes away.

# Returns whether the lease is now ours, whether what was there had expired, and what was there.
_HOLD = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local old = redis.call('HGET', KEYS[1], ARGV[1]) or '0 - '
local expiry, token = string.match(old, '^(%d+) (%S+)')
local expired = tonumber(expiry) <= now
if token ~= ARGV[2] and not expired then return {0, 0, old} end
redis.call('HSET', KEYS[1], ARGV[1], string.format('%.0f', now + ARGV[3]) .. ' ' .. ARGV[2] .. ' ' .. ARGV[4])
redis.call('EXPIRE', KEYS[1], ARGV[5])
return {1, expired and 1 or 0, old}
"""
_RELEASE = """
local old = redis.call('HGET', KEYS[1], ARGV[1]) or '0 - '
if string.match(old, '^%d+ (%S+)') ~= ARGV[2] then return 0 end
return redis.call('HDEL', KEYS[1], ARGV[1])
"""


class Holder(NamedTuple):
    until: float
    token: str
    note: bytes

    @classmethod
    def parse(cls, value: bytes) -> "Holder":
        until, token, note = value.split(b" ", 2)
        return cls(int(until) / 1000, token.decode(), note)


class Lease:
    def __init__(self, lease_manager: "LeaseManager", key: str, name: str, note: bytes = b"") -> None:
        self._lease_manager, self._key, self._field, self.note = lease_manager, key, PREFIX + name, note
        self._lock = threading.Lock()
        self._released = False
        self.token = secrets.token_hex(8)
        self.is_ours = False
        self.predecessor: Holder | None = None  # One that let the lease expire.
        self.had_gap = False  # It expired, vanished or could not be renewed, so anything may have happened.
        self.was_cut_off = False  # Redis could not be reached.

    def hold(self) -> bool:
        """Take or renew it. A lease that has vanished is taken again, so that a flushed Redis costs no work."""
        with self._lock:
            if self._released:
                return False
            arguments = self._field, self.token, int(self._lease_manager.seconds * 1000), self.note, KEY_SECONDS
            try:
                granted, expired, old = self._lease_manager.hold_script([self._key], arguments)
            except redis.RedisError:
                self.had_gap = self.was_cut_off = True
                raise
            before, self.is_ours = Holder.parse(old), bool(granted)
            self.had_gap |= bool(expired) or not granted
            if granted and before.token not in (self.token, "-"):
                self.predecessor = before
            return self.is_ours

    def release(self) -> bool:
        """Returns whether it was still ours."""
        self._lease_manager.forget(self)
        with self._lock:
            self._released = True
            try:
                return bool(self._lease_manager.release_script([self._key], [self._field, self.token]))
            except redis.RedisError:
                self.was_cut_off = True
                return False


class LeaseManager:
    """Hands out leases and renews them."""

    def __init__(self, client: redis.Redis, seconds: float) -> None:
        self.seconds = seconds
        self.hold_script: Any = client.register_script(_HOLD)
        self.release_script: Any = client.register_script(_RELEASE)
        self._leases: set[Lease] = set()

    def take(self, key: str, name: str, note: bytes = b"") -> Lease | None:
        lease = Lease(self, key, name, note)
        if not lease.hold():
            return None
        lease.had_gap = False
        self._leases.add(lease)
        return lease

    def forget(self, lease: Lease) -> None:
        self._leases.discard(lease)

    def release_all(self) -> None:
        for lease in self._leases.copy():
            lease.release()

    def renew_all(self) -> None:
        for lease in self._leases.copy():
            lease.hold()

    def renew_forever(self) -> None:
        while True:
            time.sleep(self.seconds / RENEWALS)
            with suppress(redis.RedisError):
                self.renew_all()

    @contextmanager
    def claiming(self, key: str, name: str) -> Iterator[None]:
        """Show for a while that someone is at work, whoever else is and whatever becomes of Redis."""
        lease, over = Lease(self, key, name), threading.Event()

        def renew() -> None:
            while not over.is_set():
                with suppress(redis.RedisError):
                    lease.hold()
                over.wait(self.seconds / RENEWALS)

        threading.Thread(target=renew, daemon=True).start()
        try:
            yield
        finally:
            over.set()
            lease.release()
