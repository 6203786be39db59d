"""Which job runs when, and on which worker."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.fleet import TIMEOUT, gated, plain, until, until_rows
from warmbatch.fleet.controller.dispatch import QUEUE_LENGTH, FairShare, RunnableJob


@given(
    jobs=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 150)), min_size=1, max_size=90),
    appetites=st.lists(st.integers(1, QUEUE_LENGTH), min_size=1, max_size=5),
)
def test_higher_priorities_go_first_and_equals_take_turns(jobs, appetites):
    free = {str(at): list(range(shards)) for at, (_, shards) in enumerate(jobs)}
    priority = {str(at): level for at, (level, _) in enumerate(jobs)}
    turns, waiting, served = FairShare(), [], Counter()
    for appetite in appetites * 3:
        wanted = turns.plan(
            [RunnableJob(job, priority[job], int(job), shards) for job, shards in free.items() if shards], waiting
        )
        assert wanted[: len(waiting)] == waiting
        assert len(wanted) == min(QUEUE_LENGTH, sum(map(len, free.values())))
        for job, shard in wanted[:appetite]:
            rivals = [other for other, shards in free.items() if shards]
            assert priority[job] == max(priority[other] for other in rivals)
            assert served[job] == min(served[other] for other in rivals if priority[other] == priority[job])
            assert shard == free[job].pop(0)
            served[job] += 1
        waiting = wanted[appetite:]


def test_a_dead_workers_shard_and_a_new_job_pass_the_waiting_shards():
    turns = FairShare()
    waiting = turns.plan([RunnableJob("big", 0, 0, range(10**6))], [])[5:]
    waiting = turns.plan([RunnableJob("big", 0, 0, range(5, 10**6))], waiting)
    wanted = turns.plan([RunnableJob("big", 0, 0, [2, *range(5, 999)]), RunnableJob("small", 0, 1, [0])], waiting)
    assert wanted[:3] == [("big", 2), ("small", 0), ("big", 5)]


def test_a_stream_of_small_jobs_does_not_starve_a_large_one():
    turns, waiting, free, taken = FairShare(), [], {"big": list(range(99))}, []
    for minute in range(1, 20):
        free[str(minute)] = [0]
        demands = [RunnableJob(job, 0, at, shards) for at, (job, shards) in enumerate(free.items()) if shards]
        (job, shard), *waiting = turns.plan(demands, waiting)
        free[job].remove(shard)
        taken.append(job)
    assert taken.count("big") > 3


def started(worker):
    return [event["job"] for event in worker.events("shard_started")]


@pytest.mark.slow
def test_a_small_job_passes_a_large_one_and_a_worker_holds_only_what_it_can_start(local_fleet):
    fleet = local_fleet
    fleet.controller()
    worker, large = fleet.worker("--max-num-seqs", 10), fleet.submit([f"{at:04} gate go" for at in range(1000)])
    until(lambda: started(worker))
    low, small, urgent = (
        fleet.submit(plain(10), priority=-1),
        fleet.submit(plain(10)),
        fleet.submit(plain(30), priority=5),
    )
    (queue,) = until(lambda: fleet.redis.keys("warmbatch:*:queue:*"))
    until(
        lambda: urgent.id.encode() in (fleet.redis.lindex(queue, -1) or b"") and fleet.redis.llen(queue) == QUEUE_LENGTH
    )
    assert (large.status().shards.running, fleet.backlog()) == (1, 105)
    fleet.open_gate()
    for job in (urgent, small, large, low):
        fleet.assert_whole(job)
    assert started(worker)[:4] == [large.id, urgent.id, urgent.id, urgent.id]
    assert small.id in started(worker)[4:6]
    assert started(worker).index(low.id) > 100
    assert len(worker.events("worker_ready")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "variables", "reason"),
    [
        ([], {"VERSION": "v2"}, "model version v1 and the workers have v2"),
        (["--dtype", "bfloat16"], {}, "dtype float32 and the workers have bfloat16"),
        ([], {"FORMAT": 1}, "the workers read up to 1"),
    ],
)
def test_a_worker_that_does_not_match_leaves_the_job_to_one_that_does(local_fleet, flags, variables, reason):
    fleet = local_fleet
    fleet.controller()
    first, job = fleet.worker(), fleet.submit(gated(30))
    until_rows(job, 15)
    first.terminate()
    other = fleet.ready_worker(*flags, **variables)
    until(lambda: reason in (need := job.status().waiting_for or "") and "it fails in" in need)
    fleet.open_gate()
    fleet.worker()
    fleet.assert_whole(job)
    assert [event["event"] for event in other.events() if "redis" not in event["event"]] == [
        "worker_starting",
        "worker_ready",
    ]


@pytest.mark.slow
def test_a_job_that_no_worker_matches_fails_and_leaves_the_backlog(local_fleet):
    fleet = local_fleet
    fleet.controller("--match-wait", "1s")
    unmatched, matched = fleet.submit(plain(30), revision="v0"), fleet.submit(plain(30), revision="v1")
    unserved = fleet.submit(plain(30), model="other")
    until(lambda: (fleet.backlog(), fleet.backlog("other")) == (6, 3))
    fleet.worker()
    status = unmatched.wait(TIMEOUT)
    assert (status.state, "for 1 s: it needs the revision v0" in status.error) == ("failed", True)
    fleet.assert_whole(matched)
    until(lambda: fleet.backlog() == 0)
    assert (unserved.status().state, fleet.backlog("other")) == ("in_progress", 3)


@pytest.mark.slow
def test_a_deadline_expires_a_job_and_keeps_its_finished_rows(fleet, s3):
    controller = fleet.controller()
    fleet.ready_worker()
    # Whenever the deadline strikes, what was finished by then is what must be kept.
    job = fleet.submit(gated(30), deadline=4, output=f"{s3.url}/out.jsonl")
    seen = []
    status = job.wait(TIMEOUT, lambda status: seen.append(status.rows.succeeded))
    results = list(job.results())
    assert (status.state, status.rows.succeeded, status.ended_at >= status.expires_at) == ("expired", max(seen), True)
    assert sum(result.text == prompt for result, prompt in zip(results, job.prompts, strict=True)) == max(seen)
    assert {result.line["error"]["code"] for result in results if result.error} == {"batch_expired"}
    assert len(s3.content("out.jsonl").splitlines()) == 30
    until(lambda: fleet.backlog() == 0 and controller.events("job_ended"))


@pytest.mark.slow
def test_retention_deletes_a_job_but_not_from_under_its_retry(local_fleet):
    fleet = local_fleet
    kept, parent, lone = (
        fleet.submit(plain(3)),
        fleet.submit(plain(3), retention=1),
        fleet.submit(plain(3), retention=1),
    )
    for job in (kept, parent, lone):
        job.cancel()
    child = parent.retry()
    fleet.controller()
    until(lambda: not fleet.keys(lone))
    assert parent.status().state == "cancelled"
    child.cancel()
    until(lambda: not fleet.keys(parent) and not fleet.keys(child))
    assert [status.job for status in fleet.client.jobs()] == [kept.id]


@pytest.mark.slow
def test_a_process_with_another_store_disturbs_nothing(local_fleet, tmp_path):
    fleet = local_fleet
    stray = fleet.ready_worker("--store", tmp_path / "elsewhere")
    fleet.controller()
    job = fleet.submit(plain(30))
    until(lambda: fleet.backlog() == 3)
    fleet.redis.config_resetstat()
    other = fleet.controller("--store", tmp_path / "elsewhere")
    until(lambda: other.events("controller_leading"))
    until(lambda: "the live workers use another --store" in job.status().waiting_for)
    fleet.ready_worker(model="other")
    assert "cmdstat_del" not in fleet.redis.info("commandstats")
    fleet.worker()
    fleet.assert_whole(job)
    assert started(stray) == []
