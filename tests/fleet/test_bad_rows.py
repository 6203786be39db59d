"""A row that takes its worker with it fails alone. A worker that is itself at fault fails no row."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fleet import TIMEOUT, gated, plain, until, until_rows
from warmbatch.formats.row import Row
from warmbatch.jobs.runner.isolation import (
    ISOLATE_AFTER_ATTEMPTS,
    MAX_ATTEMPTS_WITHOUT_SUCCESS,
    Attempt,
    isolation_groups,
)
from warmbatch_worker.request import Request


def play(size, deadly, evictions=0, most_at_once=99):
    """Run a shard as workers would. Returns the rows that failed, and the attempts."""
    left = {at: Row(at, at + 1, str(at), Request(["text"], 0)) for at in range(size)}
    attempts, failed = [Attempt("worker")] * ISOLATE_AFTER_ATTEMPTS, set()
    while left:
        for group in isolation_groups(list(left.values()), attempts, size - len(left) - len(failed)):
            running = [row.index for row in group if row.request]
            if deadly & set(running) or (running and evictions) or len(running) > most_at_once:
                died = Attempt("worker", rows=running, succeeded=size - len(left) - len(failed))
                attempts, evictions = [*attempts, died], max(0, evictions - 1)
                break
            failed |= {row.index for row in group if row.failure}
            for row in group:
                del left[row.index]
    return failed, attempts


@given(size=st.integers(1, 200), deadly=st.sets(st.integers(0, 199), max_size=40), evictions=st.integers(0, 1))
def test_exactly_the_deadly_rows_are_blamed_after_dying_twice_alone(size, deadly, evictions):
    failed, attempts = play(size, deadly, evictions)
    assert failed == deadly & set(range(size))
    deaths_alone = {[attempt.rows for attempt in attempts].count([row]) for row in failed}
    assert deaths_alone <= {2} or len(failed) > 5  # When only many deadly rows are left, they fail together.
    assert len(attempts) <= ISOLATE_AFTER_ATTEMPTS + evictions + 3 * len(failed)


def test_a_shard_on_which_everything_dies_is_given_up():
    failed, attempts = play(1000, set(range(1000)))
    assert (len(failed), len(attempts)) == (1000, MAX_ATTEMPTS_WITHOUT_SUCCESS)


def test_neither_a_run_of_deadly_rows_nor_groups_that_are_too_large_cost_a_sound_row():
    assert play(1000, set(range(40)))[0] == set(range(40))
    assert play(1000, set(), most_at_once=1)[0] == set()


@pytest.mark.slow
def test_a_row_that_kills_its_worker_fails_alone(fleet):
    prompts = plain(90)
    prompts[47] += " kill"
    fleet.controller()
    workers, job = [fleet.worker()], fleet.submit(prompts, shard_rows=40)

    def restart_like_kubernetes(_):
        if workers[-1].poll() is not None:
            workers.append(fleet.worker())

    status = fleet.assert_whole(job, failed=[47], meanwhile=restart_like_kubernetes)
    assert len(workers) <= 6
    (cause,) = status.failures
    assert (cause.code, cause.line, "died" in cause.message, "ran alone" in cause.message) == (
        "worker_failed",
        48,
        True,
        True,
    )
    assert list(job.results())[47].line["response"]["status_code"] == 500


@pytest.mark.slow
def test_rows_that_exhaust_memory_fail_alone_and_the_worker_stays_warm(fleet):
    prompts = plain(90)
    for row in (3, 4, 85):
        prompts[row] += " memory"
    fleet.controller()
    worker, job, other = fleet.worker(), fleet.submit(prompts, shard_rows=40), fleet.submit(plain(30))
    status = fleet.assert_whole(job, failed=[3, 4, 85])
    fleet.assert_whole(other)
    assert "out of memory" in status.failures[0].message
    assert worker.poll() is None


@pytest.mark.slow
def test_a_worker_whose_device_gives_nans_withdraws(fleet):
    fleet.lease = 10 * TIMEOUT
    fleet.controller()
    worker, job = fleet.worker(NAN_GATE="broken"), fleet.submit(gated(30))
    until_rows(job, 15)
    fleet.open_gate("broken")
    assert worker.wait(TIMEOUT) == 1
    (gone,) = fleet.client.workers()
    assert (gone.state, gone.last_failure.message) == ("failed", "The model computed NaN.")
    assert "the last one failed: The model computed NaN" in job.status().waiting_for
    fleet.open_gate()
    fleet.worker()
    fleet.assert_whole(job)
    assert fleet.attempts(job) == []
    until(lambda: [worker.state for worker in fleet.client.workers()] == ["ready", "failed"])
