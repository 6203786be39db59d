"""After each fault the job ends unaided, with every row exactly once. Gates hold shards half-way until then."""

import time

import pytest

from support.batches import write_batch
from support.fleet import TIMEOUT, gated, plain, rows_of, until, until_rows
from warmbatch import Client, Refused, UnknownJob

pytestmark = pytest.mark.slow


def half_way(fleet, *flags, **variables):
    """A controller, and one worker that holds all three shards of a job."""
    controller, worker, job = fleet.controller(), fleet.worker(*flags, **variables), fleet.submit(gated(30))
    until_rows(job, 15)
    return controller, worker, job


def write_rows(fleet, prompts):
    return write_batch(fleet.folder / "batch.jsonl", [row["body"] for row in rows_of(prompts)])


def test_a_killed_workers_shards_are_taken_over_and_its_rows_are_kept(fleet):
    _, worker, job = half_way(fleet)
    worker.kill()
    worker.wait()
    fleet.open_gate()
    fleet.worker()
    status = fleet.assert_whole(job)
    assert [share.rows for share in status.workers] == [15, 15]
    assert len(fleet.attempts(job)) >= 3
    until(lambda: [worker.state for worker in fleet.client.workers()] == ["ready", "lost"])


def test_a_worker_frozen_in_a_write_and_resumed_after_its_lease_doubles_nothing(fleet):
    fleet.controller()
    frozen, job = fleet.worker(FREEZE_BEFORE="/chunks/"), fleet.submit(gated(30))
    until(frozen.is_frozen)
    fleet.worker()
    until_rows(job, 15)
    frozen.thaw()
    until(lambda: frozen.events("shard_handed_back"))
    fleet.open_gate()
    fleet.assert_whole(job)


def test_sigterm_hands_shards_back_at_once_and_counts_no_attempt(fleet):
    fleet.lease = 10 * TIMEOUT  # So only a hand-back can free them.
    _, worker, job = half_way(fleet)
    assert (fleet.backlog(), job.status().shards.running) == (3, 3)
    worker.terminate()
    assert worker.wait(TIMEOUT) == 0
    assert (job.status().shards.running, fleet.backlog(), fleet.client.workers()) == (0, 3, [])
    fleet.open_gate()
    fleet.worker()
    fleet.assert_whole(job)
    assert fleet.attempts(job) == []


def test_sigterm_frees_the_shards_while_the_store_is_away_and_the_engine_hangs(fleet, s3):
    fleet.lease = 10 * TIMEOUT
    fleet.controller()
    worker, job = fleet.worker(), fleet.submit(["hang"])
    until(lambda: worker.events("shard_started"))
    s3.fault = lambda exchange: exchange.hang_up()
    worker.terminate()
    assert worker.wait(TIMEOUT) == 0
    s3.fault = lambda exchange: False
    assert job.status().shards.running == 0


def test_flushall_loses_nothing_and_the_backlog_comes_back(fleet):
    _, _, job = half_way(fleet)
    waiting = fleet.client.submit(rows_of(plain(4), model="other"), shard_rows=1)
    for _ in range(2):
        fleet.redis.flushall()
        until(lambda: (fleet.backlog(), fleet.backlog("other")) == (3, 4))
    assert job.status().rows.succeeded == 15
    fleet.open_gate()
    fleet.assert_whole(job)
    assert waiting.status().state == "in_progress"


@pytest.mark.parametrize("snapshot", [False, True])
def test_redis_restarts_twice_and_the_same_worker_takes_another_job(fleet, snapshot):
    fleet.lease = 10  # A busy machine must not make one lapse while Redis is up, which would count as an attempt.
    controller, worker, job = half_way(fleet)
    if snapshot:  # The restart then brings back old leases and old counts.
        fleet.redis.save()
    fleet.server.kill()
    fleet.open_gate()
    until(lambda: len(fleet.stored_rows(job)) == 30)  # A running shard needs no Redis.
    assert "Redis" in job.status().waiting_for
    fleet.server.start()
    fleet.server.kill()
    fleet.server.start()
    fleet.assert_whole(job)
    fleet.assert_whole(fleet.submit(plain(25)))
    assert fleet.attempts(job) == []
    assert (len(worker.events("worker_ready")), controller.poll(), len(controller.events("controller_ready"))) == (
        1,
        None,
        1,
    )


def test_the_store_is_unreachable_for_a_while(fleet, s3):
    fleet.lease = 20
    _, worker, job = half_way(fleet)
    refused = []
    s3.fault = lambda exchange: refused.append(exchange.command) or exchange.hang_up()
    fleet.open_gate()
    until(lambda: refused.count("PUT") >= 15)
    s3.fault = lambda exchange: False
    fleet.assert_whole(job)
    assert (fleet.attempts(job), worker.poll()) == ([], None)


def test_a_store_that_refuses_writes_shows_its_error_and_the_job_does_not_complete(fleet, s3):
    s3.fault = lambda x: x.command == "PUT" and "/chunks/" in x.path and x.refuse(403, "AccessDenied")
    fleet.controller()
    fleet.worker()
    job = fleet.submit(plain(5))
    failure = until(lambda: next((w.last_failure for w in fleet.client.workers()), None))
    assert "AccessDenied" in failure.message
    assert f"jobs/{job.id}/chunks/" in failure.message
    assert job.status().state == "in_progress"
    until(lambda: "AccessDenied" in (job.status().waiting_for or ""))
    s3.fault = lambda exchange: False
    fleet.assert_whole(job)


@pytest.mark.parametrize("moment", ["end.json", "statistics.json"])
def test_the_controller_is_killed_while_it_ends_a_job(fleet, s3, moment):
    first = fleet.controller(DIE_BEFORE=moment)
    fleet.worker()
    job = fleet.submit(plain(30), output=f"{s3.url}/out.jsonl")
    first.wait(TIMEOUT)
    assert job.status().state == "finalizing"
    fleet.controller()
    fleet.assert_whole(job)
    assert len(s3.content("out.jsonl").splitlines()) == 30


def test_two_controllers_and_the_leader_is_frozen_then_killed(fleet):
    leader, _, job = half_way(fleet)
    other = fleet.controller()
    leader.freeze()
    until(lambda: other.events("controller_leading"))
    later = fleet.submit(plain(200))
    leader.thaw()
    fleet.assert_whole(later)
    other.kill()
    fleet.open_gate()
    fleet.assert_whole(job)


@pytest.mark.parametrize("moment", ["job.json", "shards/00000001", "manifest.json"])
def test_a_submit_that_is_killed_never_runs(fleet, moment):
    fleet.controller()
    worker, batch = fleet.ready_worker(), write_rows(fleet, plain(30))
    assert fleet.start("submit", batch, "--shard-rows", 10, DIE_BEFORE=moment).wait(TIMEOUT) == -9
    until(lambda: not list(fleet.store.list("active/")))
    assert [(job.state, "submit it again" in job.error) for job in fleet.client.jobs()] == [("failed", True)] * (
        moment != "job.json"
    )
    assert not worker.events("shard_started")


@pytest.mark.parametrize("given_up", [False, True])
def test_a_killed_submit_is_finished_by_the_same_key(fleet, warmbatch, given_up):
    command = ["submit", write_rows(fleet, plain(30)), "--shard-rows", 10, "--idempotency-key", "night-1"]
    fleet.start(*command, DIE_BEFORE="shards/00000002").wait(TIMEOUT)
    half = fleet.client.find("night-1")
    assert half.status().state == "validating"
    if given_up:
        fleet.controller()
        assert half.wait(TIMEOUT).state == "failed"
    job = fleet.client.job(warmbatch(*command).out.strip())
    assert (job.id == half.id) is not given_up
    job.prompts = plain(30)
    fleet.controller()
    fleet.worker()
    fleet.assert_whole(job)


def test_clocks_ten_minutes_apart(fleet):
    fleet.controller(SKEW=600)
    slow = fleet.worker(SKEW=-600)
    submit = fleet.start("submit", write_rows(fleet, gated(30)), "--shard-rows", 10, "--deadline", "5m", SKEW=-600)
    assert submit.wait(TIMEOUT) == 0
    job = fleet.client.job(submit.log.read_text().split()[0])
    job.prompts = gated(30)
    until_rows(job, 15)
    fleet.ready_worker(SKEW=600)
    until(lambda: [worker.state for worker in fleet.client.workers()] == ["ready", "ready"])
    slow.kill()
    fleet.open_gate()
    status = fleet.assert_whole(job)
    assert time.time() - 300 < status.created_at < status.ended_at < time.time() + 300
    assert 0 < status.seconds.run < 300


def test_a_shard_that_outlasts_many_leases_is_not_delivered_again(fleet):
    fleet.lease = 5
    _, worker, job = half_way(fleet)
    idle = fleet.ready_worker()
    began = fleet.client.workers()[0].seen_at
    until(lambda: min(worker.seen_at for worker in fleet.client.workers()) > began + 2 * fleet.lease)
    fleet.open_gate()
    fleet.assert_whole(job)
    assert (len(worker.events("shard_started")), idle.events("shard_started")) == (3, [])


@pytest.mark.parametrize("in_a_write", [False, True])
@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_a_frozen_worker_that_wakes_changes_nothing(fleet, action, in_a_write):
    fleet.controller()
    job = fleet.submit(gated(10))
    worker = fleet.worker(FREEZE_BEFORE="/chunks/" * in_a_write)
    if not in_a_write:
        until_rows(job, 5)
        worker.freeze()
    until(worker.is_frozen)
    getattr(job, action)()

    def everything():
        if action == "delete":
            return fleet.keys(job)
        # A write that was already under way lands, and is ignored.
        return job.status(), list(job.results()), in_a_write or fleet.keys(job)

    before = everything()
    fleet.open_gate()
    worker.thaw()
    until(lambda: worker.events("shard_handed_back"))
    if action == "delete" and in_a_write:  # The write lands, and the worker then removes it.
        until(lambda: not fleet.keys(job))
    worker.terminate()
    assert worker.wait(TIMEOUT) == 0  # So whatever it was going to do, it has done.
    assert everything() == before
    if action == "delete":
        assert before == []
        with pytest.raises(UnknownJob):
            job.status()
    else:
        assert (before[0].state, before[0].rows.succeeded) == ("cancelled", 0 if in_a_write else 5)


def test_a_store_that_ignores_create_only_writes_is_refused_at_the_start(fleet, s3):
    s3.fault = lambda x: "If-None-Match" in x.headers and x.reply(200, {"Content-Length": 0}, b"")
    for process in (fleet.worker(), fleet.controller()):
        assert process.wait(TIMEOUT) == 2
        assert "ignores create-only writes" in process.log.read_text()
    with pytest.raises(Refused, match="ignores create-only writes"):
        fleet.submit(plain(1))


def test_processes_may_start_before_redis_and_the_store(fleet, s3):
    job = fleet.submit(plain(5))
    fleet.server.kill()
    s3.fault = lambda exchange: exchange.hang_up()
    processes = fleet.worker(), fleet.controller()
    until(lambda: all(process.events("storage_lost") for process in processes))
    s3.fault = lambda exchange: False
    until(lambda: all(process.events("redis_lost") for process in processes))
    fleet.server.start()
    fleet.assert_whole(job)


@pytest.mark.parametrize("record", ["job.json", "/shards/"])
def test_a_job_that_the_store_refuses_holds_up_no_other(fleet, s3, record):
    refused = fleet.submit(plain(30), priority=9)
    s3.fault = lambda x: refused.id in x.path and record in x.path and x.refuse(403, "AccessDenied")
    fleet.controller()
    fleet.worker()
    fleet.assert_whole(fleet.submit(plain(30)))
    s3.fault = lambda exchange: False
    fleet.assert_whole(refused)


def test_a_delete_without_redis_stops_the_workers_and_can_be_repeated(local_fleet):
    _, worker, job = half_way(local_fleet)
    alone = Client(local_fleet.store.root, broker="").job(job.id)
    alone.delete()
    until(lambda: len(worker.events("shard_handed_back")) >= 3)
    local_fleet.store.create(f"jobs/{job.id}/shards/left-by-a-killed-delete", [])
    alone.delete()
    assert local_fleet.keys(job) == []


def test_a_job_whose_own_record_is_damaged_can_be_deleted(local_fleet):
    job = local_fleet.submit(plain(3))
    (local_fleet.store.root / f"jobs/{job.id}/job.json").write_text("{")
    assert list(local_fleet.client.jobs()) == []
    job.delete()
    assert local_fleet.keys(job) == []


@pytest.mark.parametrize("record", ["shards/00000001.jsonl", "manifest.json"])
def test_a_damaged_record_fails_its_job_and_no_other(local_fleet, record):
    broken, sound = local_fleet.submit(plain(20)), local_fleet.submit(plain(20))
    (local_fleet.store.root / f"jobs/{broken.id}/{record}").write_text("{")
    local_fleet.controller()
    local_fleet.worker()
    until(lambda: f"jobs/{broken.id}/statistics.json" in local_fleet.keys(broken))
    status = broken.status()
    assert (status.state, f"{record} is damaged" in status.error) == ("failed", True)
    local_fleet.assert_whole(sound)


def test_a_lost_worker_leaves_a_trace_in_the_status_and_the_logs(local_fleet, warmbatch):
    controller = local_fleet.controller()
    first = local_fleet.ready_worker()
    name = first.events("worker_ready")[0]["worker"]
    job = local_fleet.submit(gated(4))
    until_rows(job, 2)
    first.kill()
    second = local_fleet.worker()
    (incident,) = until(lambda: job.status().incidents)
    local_fleet.open_gate()
    status = local_fleet.assert_whole(job)
    assert (status.incidents, status.shards.repeated, incident.worker, incident.shard) == ([incident], 1, name, 0)
    assert f"shard 0, after {name}" in warmbatch("status", job.id).out
    assert second.events("shard_repeated")[0]["lost_worker"] == name
    assert until(lambda: controller.events("worker_lost"))[0]["worker"] == name
