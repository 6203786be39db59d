"""Leases, on Redis's clock. They save work: two holders of one are harmless, since every write is create-only."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import redis

RENEWALS = 5  # A lease is renewed this many times in the time that it lasts.
PREFIX = "lease:"  # A lease is a field of a hash: "MILLISECOND_OF_EXPIRY TOKEN NOTE".
KEY_SECONDS = 3600  # A hash that nobody touches for this long expires.

# The script returns whether the lease is now ours, whether the earlier value had expired, and that value.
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
    """Who holds a lease, or last held it. The note is the holder's message to whoever finds the lease expired."""

    until: float
    token: str
    note: bytes

    @classmethod
    def parse(cls, value: bytes) -> "Holder":
        until, token, note = value.split(b" ", 2)
        return cls(int(until) / 1000, token.decode(), note)


class Lease:
    def __init__(self, manager: "LeaseManager", key: str, name: str, note: bytes = b"") -> None:
        self._manager = manager
        self._key = key
        self._field = PREFIX + name
        self.note = note
        self._lock = threading.Lock()
        self._released = False
        self.token = secrets.token_hex(8)
        self.is_ours = False
        self.predecessor: Holder | None = None  # This earlier holder let the lease expire.
        self.had_gap = False  # It expired, vanished or could not be renewed, so anything may have happened.
        self.was_cut_off = False  # Redis could not be reached.

    def hold(self) -> bool:
        """Take or renew the lease, and return whether it is ours.

        A lease that has vanished is taken again, so that flushing Redis costs no work.
        """
        with self._lock:
            if self._released:
                return False
            arguments = self._field, self.token, int(self._manager.seconds * 1000), self.note, KEY_SECONDS
            try:
                granted, expired, old = self._manager.hold_script([self._key], arguments)
            except redis.RedisError:
                self.had_gap = True
                self.was_cut_off = True
                raise
            self.is_ours = bool(granted)
            if expired or not granted:
                self.had_gap = True
            before = Holder.parse(old)
            if granted and before.token not in (self.token, "-"):
                self.predecessor = before
            return self.is_ours

    def release(self) -> bool:
        """Give up the lease, and return whether it was still ours."""
        self._manager.forget(self)
        with self._lock:
            self._released = True
            try:
                return bool(self._manager.release_script([self._key], [self._field, self.token]))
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
        """Take a lease and keep it renewed. Return None if someone else holds it."""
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
    def holding(self, key: str, name: str) -> Iterator[None]:
        """Hold a lease if possible, to show that someone is at work. The work goes on without it, and without Redis."""
        lease = Lease(self, key, name)
        over = threading.Event()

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
