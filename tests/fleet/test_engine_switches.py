"""A pinned job keeps its engine and goes on, although `--engine auto` has come to stand for another."""

import pytest
from msgspec.structs import replace

from support.fleet import TIMEOUT, gated, plain, until, until_rows
from warmbatch.fleet.controller.engine_switches import OpenJob, plan_switches, will_be_served
from warmbatch.fleet.redis.registry import WorkerInfo
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.records import FORMAT, ModelPin, StoredOptions
from warmbatch.jobs.runner.fingerprint import PinnedEngine

PADDED, PLANNED = PinnedEngine("padded", ""), PinnedEngine("planned", "")


def worker(name, engine, **changes):
    info = WorkerInfo(name, "fleet", FORMAT, "m", "main", 20, "ready", "v1", "bfloat16", engine)
    return replace(info, **{"engines": (PLANNED, PADDED)} | changes)


def job(engine, created_at=0, shards=4, priority=0, **pinned):
    record = new_job(now=created_at, input_name="", model="m", options=StoredOptions(priority=priority))
    return OpenJob(record, engine and replace(ModelPin("v1", "bfloat16", engine, 0.0), **pinned), shards)


def test_a_job_without_a_worker_gets_one_busy_worker_and_as_many_idle_ones_as_it_can_use():
    workers = [worker(name, "planned") for name in "abcd"]
    assert plan_switches([job("padded", shards=100), job("planned", 1)], workers) == {"a": PADDED}
    assert plan_switches([job("padded", shards=100), job(None, 1)], workers) == {"a": PADDED}
    assert plan_switches([job("padded", shards=9)], workers) == dict.fromkeys("abc", PADDED)
    assert plan_switches([job("planned"), job(None)], workers) == {}


def test_a_lone_worker_serves_the_jobs_by_rank_and_is_not_handed_back_and_forth():
    older, younger, urgent = job("padded", 0), job("planned", 1), job("planned", 2, priority=1)
    assert plan_switches([younger, older], [worker("a", "planned")]) == {"a": PADDED}
    assert plan_switches([younger, older], [worker("a", "padded", state="starting")]) == {}
    assert plan_switches([younger, older], [worker("a", "padded")]) == {}
    assert will_be_served(younger.record, younger.pin, [worker("a", "padded")])
    assert plan_switches([younger], [worker("a", "padded")]) == {"a": PLANNED}
    assert plan_switches([older, urgent], [worker("a", "padded")]) == {"a": PLANNED}


@pytest.mark.parametrize(
    ("changes", "pinned"),
    [
        ({"engines": ()}, {}),
        ({"state": "lost"}, {}),
        ({}, {"model_version": "v0"}),
        ({}, {"settings": "--num-beams=2"}),
        ({}, {"variant": "fp8 0123abcd"}),
    ],
)
def test_no_worker_switches_that_would_not_match_afterwards(changes, pinned):
    stranded, workers = job("padded", **pinned), [worker("a", "planned", **changes)]
    assert (plan_switches([stranded], workers), will_be_served(stranded.record, stranded.pin, workers)) == ({}, False)


def test_in_fp8_a_switch_is_tried_once_since_each_engine_has_its_own_measurements():
    jobs = [job("padded", 0, variant="fp8 aaaaaaaa"), job("planned", 1, variant="fp8 bbbbbbbb")]
    assert plan_switches(jobs, [worker("a", "planned", variant="fp8 cccccccc")]) == {"a": PADDED}
    switched = [worker("a", "padded", variant="fp8 dddddddd")]
    assert (plan_switches(jobs, switched), will_be_served(jobs[0].record, jobs[0].pin, switched)) == ({}, False)


@pytest.mark.parametrize(("pinned", "running"), [("padded", "planned"), ("planned", "padded")])
def test_on_gaudi_a_worker_switches_although_only_one_engine_has_an_fp8_cache(pinned, running):
    variants = {
        "padded": "fp8 aaaaaaaa, adapter 01234567",
        "planned": "fp8 bbbbbbbb, adapter 01234567, cache fp8 calibrated",
    }
    waiting = job(pinned, variant=variants[pinned])
    workers = [worker("a", running, variant=variants[running])]
    assert plan_switches([waiting], workers) == {"a": PinnedEngine(pinned, "")}
    assert will_be_served(waiting.record, waiting.pin, workers)


def pinned_to_padded(fleet):
    """Return a job that is half done, by a worker that has since gone."""
    old = fleet.ready_worker(DEFAULT_ENGINE="padded")
    begun = fleet.submit(gated(10))
    until_rows(begun, 5)
    old.terminate()
    old.wait()
    return begun


def engines_of(process):
    return [event["engine"] for event in process.events("worker_ready")]


@pytest.mark.slow
def test_a_worker_that_starts_takes_the_engine_of_an_open_job(local_fleet):
    local_fleet.controller()
    begun = pinned_to_padded(local_fleet)
    new = local_fleet.ready_worker(DEFAULT_ENGINE="planned")
    local_fleet.open_gate()
    local_fleet.assert_whole(begun)
    assert engines_of(new) == ["padded"]


@pytest.mark.slow
def test_a_warm_worker_switches_for_a_job_that_is_resumed_and_then_back_for_its_own(local_fleet):
    fleet = local_fleet
    fleet.controller()
    older = pinned_to_padded(fleet)
    older.pause()
    new = fleet.ready_worker(DEFAULT_ENGINE="planned")
    younger = fleet.submit(gated(10, "later"))
    until_rows(younger, 5)

    older.resume()
    until(lambda: older.status().shards.running)
    (reason,) = younger.status().wait_reasons
    assert (reason.kind, reason.fails_in_seconds) == ("matching_worker", None)
    fleet.open_gate()
    fleet.open_gate("later")
    fleet.assert_whole(older)
    fleet.assert_whole(younger)
    assert (engines_of(new), fleet.attempts(younger)) == (["planned", "padded", "planned"], [])
    assert len({event["worker"] for event in new.events("worker_ready")}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refusal", "library", "memory", "rank"])
def test_a_job_whose_engine_does_not_start_takes_no_worker_from_the_others(local_fleet, fault):
    fleet = local_fleet
    fleet.controller("--match-wait", "1s")
    begun = pinned_to_padded(fleet)
    new = fleet.ready_worker(DEFAULT_ENGINE="planned", BROKEN_ENGINE=f"padded {fault}")
    fleet.assert_whole(fleet.submit(plain(10)))
    assert "it needs the engine padded" in begun.wait(TIMEOUT).error
    assert (engines_of(new), len(new.events("engine_unusable"))) == (["planned"], 1)
