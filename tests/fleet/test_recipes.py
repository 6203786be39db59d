"""Recipes and schedules on real Redis, S3 and worker processes."""

import io
import json
import urllib.request
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from msgspec.structs import replace

from support.fleet import TIMEOUT, until
from warmbatch.fleet.schedules.records import latest_definition
from warmbatch.local.servers import free_port
from warmbatch.storage import keys, records

pytestmark = pytest.mark.slow

RECIPE = """\
name: facts
source: docs.csv
model: scribe
rows: 12
steps:
  - generate: {column: fact, prompt: "{{ run.date }} {{ doc }} <digit>"}
  - filter: "fact[-1] < '7'"
  - judge: {rubric: "Rate {{ fact }}"}
  - dedupe: {column: fact, earlier_runs: true}
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "docs.csv").write_text("doc\n" + "".join(f"{number}\n" for number in range(100)))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


@pytest.fixture
def ask(warmbatch):
    return lambda *command: json.loads(warmbatch(*command, "--json").out)


def rows_at(s3, address):
    key = f"{address.removeprefix(s3.url + '/')}/data/train-00000.parquet"
    return pq.read_table(io.BytesIO(s3.content(key))).to_pylist()


def backdate(fleet, name, years):
    """As if it had been added that long ago, so that so many New Years are due."""
    old = latest_definition(fleet.store, name)
    new = replace(old, since=old.since - years * 365.25 * 86400, version=old.version + 1)
    fleet.store.create(keys.log_entry(keys.schedule(name), new.version), [records.encode(new)])


def test_killing_everything_between_and_inside_steps_changes_no_row(fleet, s3, warmbatch, ask, recipe, tmp_path):
    submit = "recipe", "submit", recipe, "--date", "2026-01-01", "-o", f"{s3.url}/out"
    run = warmbatch(*submit).out.strip()
    worker = fleet.worker(model="scribe", DIE_BEFORE="/chunks/")
    for fatal in ("manifest.json", "/open", "steps/001", "002/00000000", "/rejected/", "published.json"):
        controller = fleet.controller(DIE_BEFORE=fatal)
        while until(lambda c=controller, w=worker: c.poll() or w.poll()) and not controller.poll():
            worker = fleet.worker(model="scribe")
        assert fleet.client.latest_dataset("facts") is None
        fleet.redis.flushall()
    fleet.controller()
    done = warmbatch(*submit, "--wait", "--timeout", TIMEOUT)
    assert (done.status, done.out.strip(), fleet.client.latest_dataset("facts")) == (0, run, f"{s3.url}/out")
    status, jobs = ask("recipe", "status", run), list(fleet.client.jobs())
    assert (len(jobs), sum(job.rows.total for job in jobs)) == (
        2 * status["rounds"],
        status["attempts"] + status["steps"][2]["rows"],
    )

    alone = fleet.start(
        "recipe", "run", recipe, "--date", "2026-01-01", "-o", tmp_path / "alone", WARMBATCH_STORE=tmp_path / "own"
    )
    assert alone.wait(TIMEOUT) == 0
    expected = pq.read_table(tmp_path / "alone/data").to_pylist()
    assert (rows_at(s3, f"{s3.url}/out"), len(expected)) == (expected, 12)


def test_a_run_that_was_stopped_goes_on_when_it_is_submitted_again(local_fleet, warmbatch, ask, recipe, tmp_path):
    fleet, submit = local_fleet, ("recipe", "submit", recipe, "--date", "2026-01-01")
    fleet.open_gate("hold")
    fleet.controller(), fleet.worker(model="scribe")
    run = warmbatch(*submit).out.strip()
    until(lambda: fleet.backlog("scribe"))
    fleet.client.job(job := ask("recipe", "status", run)["job"]).cancel()
    until(lambda: ask("recipe", "status", "facts")["state"] == "failed")
    assert ask("recipe", "status", run)["error"] == f"Its job {job} was cancelled."
    until(lambda: not fleet.backlog("scribe"))
    warmbatch(*submit)
    until(lambda: fleet.backlog("scribe"))
    assert "is cancelled" in warmbatch("recipe", "cancel", run).err
    until(lambda: not fleet.backlog("scribe"))
    (tmp_path / "gates/hold").unlink()
    done = warmbatch(*submit, "--wait", "-o", tmp_path / "out", "--timeout", TIMEOUT)
    assert (done.status, done.out.strip(), len(pq.read_table(tmp_path / "out/data"))) == (0, run, 12), done.err


def test_each_due_time_gives_one_run_with_a_death_and_two_controllers(fleet, s3, warmbatch, ask, recipe):
    output = f"{s3.url}/sets/{{{{ run.date }}}}"
    added = warmbatch("schedule", "add", "yearly", recipe, "--cron", "@yearly", "--catch-up", 2, "-o", output)
    assert (added.status, "No controller" in added.err) == (0, True), added.err
    recipe.with_name("docs.csv").unlink()
    backdate(fleet, "yearly", years=3)
    fleet.worker(model="scribe")
    assert fleet.controller(DIE_BEFORE="schedules/launched").wait(TIMEOUT)
    ports = [free_port(), free_port()]
    for port in ports:
        fleet.controller("--port", port)
    until(lambda: len(list(fleet.store.list(keys.launches("yearly")))) == 2)
    until(lambda: ask("schedule", "list")[0]["last"]["outcome"] == "completed")
    runs = [ask("recipe", "status", key.rpartition("/")[2]) for key in fleet.store.list(keys.runs_of("facts"))]
    assert ([run["state"] for run in runs], len({run["seed"] for run in runs})) == (["completed"] * 2, 2)
    second, first = (rows_at(s3, run["dataset"]) for run in runs)
    assert (runs[0]["dataset"], second[0]["fact"][:10]) == (f"{s3.url}/sets/{runs[0]['date']}", runs[0]["date"])
    assert int(first[-1]["doc"]) < int(second[0]["doc"]) < int(first[-1]["doc"]) + 12
    listed = warmbatch("schedule", "list").out
    assert (f"completed  {runs[0]['run']}" in listed, "last missed" in listed) == (True, True)
    until(lambda: any(metric(port, 'missed_timestamp_seconds{schedule="yearly"}') for port in ports))
    assert (warmbatch("schedule", "remove", "yearly").status, ask("schedule", "list")) == (0, [])


def metric(port, name):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = []
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"warmbatch_schedule_{name}"))


def test_scheduled_jobs_take_the_next_rows_and_a_failure_shows(local_fleet, warmbatch, ask, recipe, tmp_path):
    fleet, asked = local_fleet, ("--cron", "@yearly", "--model", "scribe", "--prompt", "{{ run.date }} {{ doc }}")
    warmbatch("schedule", "add", "rows", tmp_path / "docs.csv", *asked, "--limit", 60, "--catch-up", 3)
    warmbatch("schedule", "add", "late", tmp_path / "{{ run.date }}.csv", *asked)
    assert "--replace" in warmbatch("schedule", "add", "late", tmp_path / "docs.csv", *asked).err
    backdate(fleet, "rows", years=3), backdate(fleet, "late", years=1)
    fleet.controller("--port", port := free_port()), fleet.worker(model="scribe")
    until(
        lambda: [(each["last"] or {}).get("outcome") for each in ask("schedule", "list")] == ["failed", "no_new_rows"]
    )
    jobs = [fleet.client.job(status.job) for status in fleet.client.jobs(labels={"schedule": "rows"})]
    texts = [[result.text.split() for result in job.results()] for job in reversed(jobs)]
    assert [[int(doc) for _, doc in rows] for rows in texts] == [[*range(60)], [*range(60, 100)]]
    assert int(texts[0][0][0][:4]) + 1 == int(texts[1][0][0][:4])
    assert "no such file" in warmbatch("schedule", "list").out
    until(lambda: metric(port, 'failed{schedule="late"}') == 1 == metric(port, "failed"))


def test_retention_removes_old_runs_but_never_the_latest(local_fleet, warmbatch, ask, recipe):
    fleet = local_fleet
    warmbatch("schedule", "add", "s", recipe, "--cron", "@yearly", "--catch-up", 2, "--retention", "0.001s")
    backdate(fleet, "s", years=2)
    controller, _ = fleet.controller(), fleet.worker(model="scribe")
    until(lambda: len({each["run"] for each in controller.events("run_ended")}) == 2)
    latest = ask("schedule", "list")[0]["last"]["id"]
    assert {key.split("/")[2] for prefix in ("datasets/", "recipes/runs/") for key in fleet.store.list(prefix)} == {
        latest
    }
    assert {job.labels["run"] for job in fleet.client.jobs()} == {latest}
    assert len(pq.read_table(f"{fleet.client.latest_dataset('facts')}/data")) == 12


def test_declared_schedules_follow_their_file(local_fleet, warmbatch, ask, recipe, tmp_path):
    fleet, file = local_fleet, tmp_path / "declared.yaml"
    warmbatch("schedule", "add", "own", recipe, "--cron", "@yearly")

    def declare(*names, cron="@yearly"):
        file.write_text(json.dumps({"schedules": [{"name": n, "cron": cron, "input": "s3://b/k"} for n in names]}))
        return fleet.controller("--schedules", file)

    def listed():
        return [(each["name"], each["cron"]) for each in ask("schedule", "list")]

    first = declare("a", "b")
    until(lambda: len(listed()) == 3)
    assert "change it there" in warmbatch("schedule", "remove", "a").err
    first.terminate(), first.wait()
    declare("b", cron="0 0 29 2 *")
    until(lambda: listed() == [("b", "0 0 29 2 *"), ("own", "@yearly")])
    refused = declare("b", cron="never")
    assert (refused.wait(TIMEOUT), "line 1: `cron` should be" in refused.log.read_text()) == (2, True)
