"""The fleet's commands, as a user types them."""

import gzip
import json

import pytest

from support.batches import completion, line, read_lines, write_batch
from support.fleet import TIMEOUT, gated, plain, rows_of, until, until_rows
from warmbatch.local.servers import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def batch(tmp_path):
    def write(prompts, *more):
        return write_batch(tmp_path / "batch.jsonl", [*(row["body"] for row in rows_of(prompts)), *more])

    return write


def texts(path):
    return [row["response"] and row["response"]["body"].get("choices", [{}])[0].get("text") for row in read_lines(path)]


def test_a_job_waits_says_for_what_and_then_runs(local_fleet, warmbatch, batch, output, tmp_path):
    submitted = warmbatch("submit", batch(plain(25)), "--shard-rows", 10, "--label", "team=search")
    job = submitted.out.removesuffix("\n")
    assert (submitted.status, len(job)) == (0, 19)
    assert "warmbatch controller" in warmbatch("status", job).out
    local_fleet.controller()
    until(lambda: local_fleet.backlog() == 3)
    local_fleet.ready_worker(model="other")
    status = json.loads(warmbatch("status", job, "--json").out)
    assert status["waiting_for"] == "a worker: start `warmbatch worker --model echo` (the live workers serve other)"
    assert status["wait_reasons"] == [{"kind": "worker", "detail": "the live workers serve other"}]
    assert (status["state"], status["rows"]["total"], status["rows"]["succeeded"]) == ("in_progress", 25, 0)
    timed_out = warmbatch("wait", job, "--timeout", 0)
    assert (timed_out.status, "still in_progress, waiting for a worker" in timed_out.err) == (1, True)

    local_fleet.worker()
    assert warmbatch("wait", job, "--stats", tmp_path / "stats.json").status == 0
    assert warmbatch("results", job, "-o", output).status == 0
    assert texts(output) == plain(25)
    assert warmbatch("results", job).out == output.read_text()
    status = json.loads(warmbatch("status", job, "--json").out)
    assert status == json.loads((tmp_path / "stats.json").read_text())
    assert (status["state"], status["labels"], status["model"]["version"]) == ("completed", {"team": "search"}, "v1")
    assert status["seconds"]["startup"] == 0.5
    name = next(w["name"] for w in json.loads(warmbatch("workers", "--json").out) if w["model"] == "echo")
    report = json.loads((local_fleet.store.root / f"jobs/{job}/reports/00000002.json").read_text())
    assert report["workers"] == [{"worker": name, "device": "no device", "model_version": "v1", "rows": 5}]
    assert report["summary"]["totals"]["completion_tokens"] == 15
    assert name in warmbatch("workers").out
    until(lambda: local_fleet.backlog() == 0 and not local_fleet.redis.keys(f"*{job}"))


def test_the_fleet_writes_an_s3_output_after_the_submitter_has_left(fleet, s3, warmbatch, batch):
    s3.client.put_object(Bucket=s3.bucket, Key="in.jsonl", Body=batch(plain(25)).read_bytes())
    job = warmbatch("submit", f"{s3.url}/in.jsonl", "-o", f"{s3.url}/out.jsonl.gz", "--shard-rows", 4).out.strip()
    s3.client.delete_object(Bucket=s3.bucket, Key="in.jsonl")
    fleet.controller()
    fleet.worker()
    assert warmbatch("wait", job).status == 0
    rows = map(json.loads, gzip.decompress(s3.content("out.jsonl.gz")).splitlines())
    assert [row["response"]["body"]["choices"][0]["text"] for row in rows] == plain(25)


def test_an_output_that_is_refused_fails_the_job_and_keeps_its_rows(fleet, s3, warmbatch, output):
    job = fleet.submit(plain(5), output=f"{s3.url}/out.jsonl")
    s3.fault = lambda exchange: "out.jsonl" in exchange.path and exchange.refuse(403, "AccessDenied")
    fleet.controller()
    fleet.worker()
    waited = warmbatch("wait", job.id)
    assert (waited.status, "AccessDenied" in waited.err, "out.jsonl" in waited.err) == (1, True, True)
    warmbatch("results", job.id, "-o", output)
    assert texts(output) == plain(5)


@pytest.mark.parametrize(("flags", "status"), [([], 3), (["--max-failed", 0.5], 0)])
def test_submit_and_wait_exits_as_run_would(local_fleet, warmbatch, batch, output, flags, status):
    local_fleet.controller()
    local_fleet.worker()
    done = warmbatch("submit", batch(plain(3), "not json"), "--wait", "-o", output, *flags)
    assert (done.status, len(done.out.splitlines())) == (status, 1)
    assert "1 with invalid_json_line, first on line 4" in done.err
    assert texts(output) == [*plain(3), None]


def test_max_failed_stops_a_job_that_is_past_it(local_fleet, warmbatch, batch):
    local_fleet.controller()
    local_fleet.worker()
    done = warmbatch("submit", batch(["gate never"] * 200, *["not json"] * 20), "--wait", "--max-failed", 0.05)
    assert (done.status, "Stopped early: 20 of 220" in done.err) == (1, True)


def test_results_while_it_runs_then_cancel_then_retry_the_rest(fleet, warmbatch, output):
    fleet.controller()
    worker, job = fleet.worker(), fleet.submit(gated(30))
    until_rows(job, 15)
    assert "15 rows that are finished, of 30" in warmbatch("results", job.id, "-o", output).err
    assert texts(output) == job.prompts[::2]
    assert "has not ended" in warmbatch("retry", job.id).err

    assert [warmbatch("cancel", job.id).status for _ in range(2)] == [0, 0]
    until(lambda: len(worker.events("shard_handed_back")) >= 3 and fleet.backlog() == 0)
    waited, status = warmbatch("wait", job.id), job.status()
    assert (waited.status, status.state, status.rows.succeeded, status.rows.failed) == (1, "cancelled", 15, 15)
    warmbatch("results", job.id, "-o", output)
    assert texts(output) == [None if at % 2 else prompt for at, prompt in enumerate(job.prompts)]
    assert {row["error"]["code"] for row in read_lines(output)[1::2]} == {"batch_cancelled"}
    assert warmbatch("pause", job.id).status == 2

    fleet.open_gate()
    retried = warmbatch("retry", job.id, "--wait", "-o", output)
    child = fleet.client.job(retried.out.strip())
    assert (retried.status, texts(output), fleet.stored_rows(child)) == (0, job.prompts, list(range(1, 30, 2)))
    status = child.status()
    assert (status.rows.succeeded, status.rows.reused, status.tokens.completion, status.retry_of) == (
        30,
        15,
        90,
        job.id,
    )
    assert job.status().rows.succeeded == 15


def test_retrying_the_rows_that_were_cut_off(local_fleet, warmbatch, batch, output):
    local_fleet.controller()
    local_fleet.worker()
    job = warmbatch("submit", batch(plain(10), "not json"), "--wait", "--shard-rows", 2).out.strip()
    assert "--max-tokens" in warmbatch("retry", job, "--cut-off").err
    assert "larger --max-tokens" in warmbatch("retry", job, "--cut-off", "--max-tokens", 1).err
    retried = warmbatch("retry", job, "--cut-off", "--max-tokens", 3, "--wait", "-o", output)
    lengths = [row["response"]["body"]["usage"]["completion_tokens"] for row in read_lines(output)[:10]]
    child = local_fleet.client.job(retried.out.strip())
    assert (retried.status, lengths, local_fleet.stored_rows(child)) == (3, [3, 3, 3, 4, 5] * 2, [0, 1, 5, 6])
    status = child.status()
    assert (status.tokens.completion, status.rows.reused, status.failures[0].line) == (36, 7, 11)


def test_a_paused_job_gives_up_its_shards_and_its_backlog_until_resumed(fleet, warmbatch):
    fleet.controller()
    worker, job = fleet.worker(), fleet.submit(gated(30))
    until_rows(job, 15)
    assert warmbatch("pause", job.id).status == 0
    until(lambda: len(worker.events("shard_handed_back")) >= 3 and fleet.backlog() == 0)
    fleet.open_gate()
    fleet.assert_whole(fleet.submit(plain(30)))
    status = job.status()
    assert (status.state, status.paused, status.rows.succeeded) == ("in_progress", True, 15)
    assert "warmbatch resume" in status.waiting_for
    assert warmbatch("resume", job.id).status == 0
    fleet.assert_whole(job)


def test_delete_leaves_no_data_and_spares_no_retry_unasked(local_fleet, warmbatch):
    local_fleet.controller()
    local_fleet.worker()
    job = local_fleet.submit(["a secret"] * 5, labels={"about": "billing"}, idempotency_key="a secret")
    job.wait(TIMEOUT)
    assert "add --cut-off" in warmbatch("retry", job.id, "--max-tokens", 9).err
    child = job.retry(cut_off=True, max_tokens=9)
    child.wait(TIMEOUT)
    refused = warmbatch("delete", job.id)
    assert (refused.status, child.id in refused.err, len(list(child.results()))) == (2, True, 5)
    assert warmbatch("delete", job.id, "--with-retries").status == 0
    root = local_fleet.store.root
    assert not [path for path in root.rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    assert not list((root / "jobs").iterdir())
    assert "has been deleted" in warmbatch("status", child.id).err
    assert local_fleet.submit(["new"], idempotency_key="a secret").id != job.id


def test_one_key_gives_one_job_and_other_input_is_refused(local_fleet, warmbatch, batch):
    first, again = (warmbatch("submit", batch(plain(3)), "--idempotency-key", "a/../b") for _ in range(2))
    assert first.out == again.out
    for prompts, flags, word in ((plain(4), [], "input"), (plain(3), ["--priority", 1], "priority")):
        other = warmbatch("submit", batch(prompts), "--idempotency-key", "a/../b", *flags)
        assert (other.status, other.out, f"other {word}" in other.err) == (2, "", True)
    assert len(list(local_fleet.client.jobs())) == 1


def test_jobs_are_listed_newest_first_and_labels_stay_text(local_fleet, warmbatch):
    jobs = [local_fleet.submit(plain(2), labels={"n": str(at % 2), "x": "[red]\x1b[2J\n"}) for at in range(3)]
    jobs[0].cancel()

    def listed(*flags):
        return [job["job"] for job in json.loads(warmbatch("jobs", "--json", *flags).out)]

    created = {job.job: job.created_at for job in local_fleet.client.jobs()}
    assert [int(created[job] * 1000) for job in listed()] == sorted(
        (int(t * 1000) for t in created.values()), reverse=True
    )
    assert set(listed("--label", "n=0")) == {jobs[0].id, jobs[2].id}
    assert (listed("--state", "cancelled"), listed("--limit", 1)) == ([jobs[0].id], listed()[:1])
    table = warmbatch("jobs").out
    assert (len(table.splitlines()), "[red]\\x1b[2J\\n" in table) == (4, True)


def test_a_job_can_be_read_and_steered_from_the_store_alone(local_fleet, warmbatch, monkeypatch):
    local_fleet.controller()
    worker, job = local_fleet.worker(), local_fleet.submit(gated(30))
    until_rows(job, 15)
    monkeypatch.delenv("WARMBATCH_BROKER")
    assert json.loads(warmbatch("status", job.id, "--json").out)["rows"]["succeeded"] == 15
    assert warmbatch("pause", job.id).status == 0
    until(lambda: len(worker.events("shard_handed_back")) >= 3)
    assert "is cancelled; 15 of 30" in warmbatch("cancel", job.id).err


def test_one_config_file_serves_every_command(local_fleet, warmbatch, batch, tmp_path, monkeypatch):
    settings = {name.removeprefix("WARMBATCH_").lower(): value for name, value in local_fleet.variables.items()}
    config = tmp_path / "fleet.yaml"
    config.write_text(
        json.dumps(settings | {"submit": {"label": ["a=1", "b=2"], "priority": 4}, "worker": {"port": 1}})
    )
    for name in local_fleet.variables:
        monkeypatch.delenv(name)
    job = warmbatch("submit", batch(plain(1)), "--config", config).out.strip()
    status = json.loads(warmbatch("status", job, "--json", "--config", config).out)
    assert (status["labels"], status["priority"]) == ({"a": "1", "b": "2"}, 4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["submit", "BATCH", "-o", "out.jsonl"], "add --wait"),
        (["submit", "BATCH", "--timeout", "5"], "add --wait"),
        (["submit", "BATCH", "--deadline", "soon"], "such as 90s"),
        (["submit", "BATCH", "--retention", "0"], "greater than 0"),
        (["submit", "BATCH", "--priority", "5000"], "1000"),
        (["submit", "BATCH", "--label", "team"], "NAME=VALUE"),
        (["submit", "BATCH", "--label", "a=\udcff"], "--label should"),
        (["submit", "BATCH", "--idempotency-key", ""], "--idempotency-key should"),
        (["submit", "BATCH", "--broker", "redis://:hunter2@127.0.0.1:CLOSED"], "Cannot use Redis"),
        (["submit", "BATCH", "--broker", "amqp://u:hunter2@127.0.0.1"], "such as redis://"),
        (["submit", "BATCH", "--broker", ""], "No broker"),
        (["submit", "BATCH", "--store", ""], "No store"),
        (["submit", "TWICE"], "again on line 2"),
        (["status", "../../etc"], "not a job id"),
        (["delete", ""], "not a job id"),
        (["wait", "0123456789abcdef012"], "There is no job"),
        (["controller", "--config", "CONFIG"], "line 1: This is not valid YAML"),
        (["controller", "--host", "127.0.0.1"], "add --port"),
        (["controller", "--match-wait", "long"], "--match-wait: should be"),
    ],
)
def test_what_is_wrong_is_refused_and_leaves_no_job(
    local_fleet, warmbatch, batch, tmp_path, monkeypatch, arguments, said
):
    monkeypatch.chdir(tmp_path)
    twice = write_batch(tmp_path / "twice.jsonl", [line("a", completion(model="echo"))] * 2)
    files = {"BATCH": batch(plain(1)), "TWICE": twice, "CONFIG": tmp_path / "config.yaml"}
    files["CONFIG"].write_text("broker: redis://:hunter2@host: 1")
    refused = warmbatch(*(files.get(word) or word.replace("CLOSED", str(free_port())) for word in arguments))
    assert (refused.status, refused.out, "hunter2" in refused.err) == (2, "", False)
    assert said in refused.err
    assert [*local_fleet.store.list("jobs/"), *local_fleet.store.list("active/")] == []
