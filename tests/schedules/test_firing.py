"""`schedule run`, outputs in a folder, and reusing the last run, on a fleet whose store is a directory."""

import json

import pytest

from support.fleet import TIMEOUT, until
from warmbatch.fleet.connection import Connection
from warmbatch.fleet.redis.leases import LeaseManager
from warmbatch.fleet.redis.state_cache import BACKGROUND_LEASE

pytestmark = pytest.mark.slow

RARELY = ("--cron", "0 0 29 2 *")
ASKING = ("--model", "echo", "--prompt", "{{ text }}", "--raw", "--max-tokens", 2)


@pytest.fixture
def table(local_fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    return path


def fired(warmbatch, fleet, *flags):
    outcome = warmbatch("schedule", "run", "s", *flags)
    assert outcome.status == 0, outcome.err
    return fleet.client.job(outcome.out.strip())


def test_a_run_reuses_the_last_and_writes_to_a_folder(local_fleet, warmbatch, table, tmp_path):
    local_fleet.controller()
    worker = local_fleet.ready_worker()
    output = "out/{{ run.date }}/answers.jsonl"
    assert warmbatch("schedule", "add", "s", "in.csv", *RARELY, *ASKING, "--reuse", "last", "-o", output).status == 0
    first = fired(warmbatch, local_fleet)
    assert first.wait(TIMEOUT).rows.reused == 0
    table.write_text("text\nnew\nc\na\n")
    second = fired(warmbatch, local_fleet)
    status = second.wait(TIMEOUT)
    assert (status.state, status.rows.reused, status.output.startswith(str(tmp_path))) == ("completed", 2, True)
    with open(status.output) as lines:  # noqa: PTH123
        assert [json.loads(line)["output"] for line in lines] == ["new", "c", "a"]

    assert warmbatch("delete", second.id).status == 0
    assert fired(warmbatch, local_fleet).wait(TIMEOUT).rows.reused == 0
    assert worker.poll() is None


def test_a_run_that_is_going_or_its_output_is_never_run_over(local_fleet, warmbatch, table, tmp_path):
    flags = *RARELY, *ASKING, "--limit", 2, "-o", "out/{{ run.date }}.jsonl"
    assert warmbatch("schedule", "add", "s", "in.csv", *flags).status == 0
    first = fired(warmbatch, local_fleet, "-o", "mine.jsonl")
    assert "is still going" in warmbatch("schedule", "run", "s").err
    local_fleet.controller()
    local_fleet.worker()
    first.wait(TIMEOUT)
    assert "Another run of s has the output" in warmbatch("schedule", "run", "s", "-o", "mine.jsonl").err
    assert [result.text for result in first.results()] == ["a", "b"]
    second = fired(warmbatch, local_fleet)
    second.wait(TIMEOUT)
    assert [result.text for result in second.results()] == ["c"]
    assert "no new rows" in warmbatch("schedule", "run", "s", "-o", "last.jsonl").err
    assert "There is no schedule" in warmbatch("schedule", "run", "t").err


def test_a_run_outlives_the_death_of_whoever_was_storing_it(local_fleet, warmbatch, table, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("warmbatch.fleet.submission.shard_input", die)
    assert warmbatch("schedule", "add", "s", "in.csv", *RARELY, *ASKING).status == 0
    warmbatch("schedule", "run", "s")
    warmbatch("submit", "in.csv", *ASKING)
    plain, scheduled = (local_fleet.client.job(status.job) for status in local_fleet.client.jobs())
    cache = Connection(*local_fleet.variables.values()).cache
    with LeaseManager(cache.redis, 60).holding(cache.job_key("schedule:s"), BACKGROUND_LEASE):
        local_fleet.controller()
        assert "Its submitter stopped" in plain.wait(TIMEOUT).error
    local_fleet.worker()
    assert scheduled.wait(TIMEOUT).state == "completed"
    assert [result.text for result in scheduled.results()] == ["a", "b", "c"]


def test_a_recipe_says_what_it_waits_for_until_its_dataset_is_there(local_fleet, warmbatch, table, tmp_path):
    recipe = "name: r\nmodel: scribe\nsource: in.csv\nsteps: [generate: {column: a, prompt: '{{ text }}'}]"
    (tmp_path / "r.yaml").write_text(recipe)
    assert warmbatch("schedule", "add", "s", "r.yaml", *RARELY, "-o", "sets/{{ run.stamp }}/").status == 0
    run = warmbatch("schedule", "run", "s").out.strip()
    assert "start `warmbatch controller`" in warmbatch("recipe", "status").out
    local_fleet.controller()
    until(lambda: "start `warmbatch worker --model scribe`" in warmbatch("recipe", "status", run).out)
    local_fleet.worker(model="scribe")
    until(lambda: json.loads(warmbatch("recipe", "status", run, "--json").out)["state"] == "completed")
    assert len(list(tmp_path.glob("sets/*/data/train-00000.parquet"))) == 1
