"""Waits for a job to end, through outages."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from redis import RedisError

from warmbatch.errors import WaitTimeout
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.jobs.progress.status import Status
from warmbatch_worker.errors import Unreachable

_LAST_ASK_SECONDS = 5.0  # What the request that is under way when the time runs out may still take.


def wait_for_end(
    job_id: str,
    ask: Callable[[], Status],
    board: StateCache | None,
    timeout: float | None,
    on_progress: Callable[[Status], object] | None,
) -> Status:
    began = time.monotonic()
    deadline = math.inf if timeout is None else began + timeout
    while True:
        asked = time.monotonic()
        if status := _ask_until(ask, deadline + _LAST_ASK_SECONDS):
            if on_progress:
                on_progress(status)
            if status.is_final:
                return status
        if (now := time.monotonic()) >= deadline:
            state = f"is still {status.state}" if status else "cannot be reached in the store"
            why = f", waiting for {status.waiting_for}" if status and status.waiting_for else ""
            raise WaitTimeout(f"After {timeout:g} s, job {job_id} {state}{why}. It goes on; wait again or cancel it.")
        # Less often as the job gets older, and as asking gets dearer.
        seconds = max(min(5.0, 0.5 + (now - began) / 5), min(30.0, 2 * (now - asked)))
        _nap(board, job_id, min(seconds, deadline - now), glance=min(1.0, 0.1 + (now - began) / 600))


def _nap(board: StateCache | None, job_id: str, seconds: float, glance: float) -> None:
    """Wakes early when the job's hints go, as they do at its end. A glance at Redis costs far less than a status."""
    until, was_counted = time.monotonic() + seconds, False
    with suppress(RedisError):
        while board and time.monotonic() + glance < until:
            if not (is_counted := board.has_progress(job_id)) and was_counted:
                return
            was_counted = is_counted
            time.sleep(glance)
    time.sleep(max(0.0, until - time.monotonic()))


def _ask_until(ask: Callable[[], Status], deadline: float) -> Status | None:
    """On a thread, because a request rides out an outage for minutes."""
    answer: Future[Status] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return answer.result(min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX / 2))
    except (TimeoutError, Unreachable):
        return None
