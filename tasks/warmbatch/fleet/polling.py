"""Waits for a job to end, through outages."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from redis import RedisError

from warmbatch.errors import Unreachable, WaitTimeout
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs.progress.status import Status

_GRACE_SECONDS = 5.0  # A request that is under way when the time runs out may take this much longer.


def wait_for_end(
    job_id: str,
    read_status: Callable[[], Status],
    cache: StateCache | None,
    timeout: float | None,
    on_progress: Callable[[Status], object] | None,
) -> Status:
    began = time.monotonic()
    deadline = math.inf if timeout is None else began + timeout
    while True:
        read_at = time.monotonic()
        if status := _read_until(read_status, deadline + _GRACE_SECONDS):
            if on_progress:
                on_progress(status)
            if status.is_final:
                return status
        if (now := time.monotonic()) >= deadline:
            state = f"is still {status.state}" if status else "cannot be reached in the store"
            why = f", waiting for {status.waiting_for}" if status and status.waiting_for else ""
            raise WaitTimeout(f"After {timeout:g} s, job {job_id} {state}{why}. It goes on; wait again or cancel it.")
        # Polls get rarer as the wait goes on, and as reading a status takes longer.
        seconds = max(min(5.0, 0.5 + (now - began) / 5), min(30.0, 2 * (now - read_at)))
        _sleep(cache, job_id, min(seconds, deadline - now), check_seconds=min(1.0, 0.1 + (now - began) / 600))


def _sleep(cache: StateCache | None, job_id: str, seconds: float, check_seconds: float) -> None:
    """Sleep, but wake early if the job's progress leaves Redis, as it does at the end. That check costs little."""
    until = time.monotonic() + seconds
    was_cached = False
    with suppress(RedisError):
        while cache and time.monotonic() + check_seconds < until:
            is_cached = cache.has_progress(job_id)
            if was_cached and not is_cached:
                return
            was_cached = is_cached
            time.sleep(check_seconds)
    time.sleep(max(0.0, until - time.monotonic()))


def _read_until(read_status: Callable[[], Status], deadline: float) -> Status | None:
    """Return the status, or None if it cannot be had in time. It uses a thread, since retries may take minutes."""
    answer: Future[Status] = Future()

    def run() -> None:
        try:
            answer.set_result(read_status())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return answer.result(min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX / 2))
    except (TimeoutError, Unreachable):
        return None
