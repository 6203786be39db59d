"""The Python client, and the Celery task that other applications send."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from celery import Celery

from support.fleet import TIMEOUT, plain, rows_of, until
from warmbatch import Client, Refused, WaitTimeout

pytestmark = pytest.mark.slow


def test_rows_go_in_and_results_come_out_with_progress(local_fleet):
    job = Client().submit(iter([*rows_of(plain(3)), {"custom_id": "bad"}]), deadline=timedelta(hours=1))
    with pytest.raises(WaitTimeout, match="a controller"):
        job.wait(timeout=0)
    for wrong in (lambda: job.wait("5s"), lambda: Client().jobs(labels="a=b")):
        with pytest.raises(Refused, match="must be"):
            wrong()
    local_fleet.controller()
    local_fleet.worker()
    seen = []
    status = job.wait(TIMEOUT, on_progress=seen.append)
    assert (seen[-1], status.expires_at - status.created_at) == (status, 3600)
    *good, bad = job.results()
    assert [(result.text, result.finish_reason, result.error) for result in good] == [
        (p, "length", None) for p in plain(3)
    ]
    assert (bad.custom_id, bad.text, bad.error) == ("bad", None, "Line 4: `url` is missing; add it.")


def test_submitters_that_race_with_one_key_get_one_job(fleet):
    with ThreadPoolExecutor(6) as pool:
        ids = set(pool.map(lambda _: Client().submit(rows_of(plain(30)), idempotency_key="k").id, range(6)))
    assert ids == {status.job for status in fleet.client.jobs()} == {fleet.client.find("k").id}
    assert fleet.client.find("other") is None


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([], {}, "empty"),
        (rows_of(["a"])[0], {}, "give a list with a dict for each row"),
        (["just a prompt"], {}, "Row 1 is of the type str"),
        ([{"text": "a"}], {}, "not an OpenAI Batch file"),
        ([{"custom_id": object()}], {}, "Row 1 cannot be written as JSON"),
        (rows_of(["a"]), {"output": "here.jsonl"}, "s3://"),
        (rows_of(["a"]), {"priority": "high"}, "priority"),
        (rows_of(["a"]), {"labels": {"n": 1}}, "labels"),
        (rows_of(["a"]), {"deadline": float("nan")}, "deadline"),
    ],
)
def test_a_wrong_call_is_refused(local_fleet, rows, options, said):
    with pytest.raises(Refused, match=said):
        Client().submit(rows, **options)


def test_the_client_loads_no_model_library():
    code = "import sys, warmbatch; warmbatch.Client; print({'torch', 'numpy', 'celery'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def send(fleet):
    with Celery("other", broker=fleet.server.url, set_as_current=False) as app:
        yield lambda *args, **kwargs: app.send_task("warmbatch.submit", args, kwargs, queue="warmbatch").id


def test_another_celery_application_submits_by_name(fleet, s3, send):
    s3.client.put_object(Bucket=s3.bucket, Key="in.jsonl", Body="\n".join(map(json.dumps, rows_of(plain(12)))))
    tasks = [send(input=f"{s3.url}/in.jsonl", output=f"{s3.url}/out.jsonl", idempotency_key="k") for _ in range(2)]
    tasks.append(send(rows_of(plain(12)), labels={"from": "rows"}))
    fleet.controller(CELERY_BROKER_URL="memory://", CELERY_RESULT_BACKEND="no-such-backend")
    fleet.worker(CELERY_BROKER_URL="memory://")
    jobs = [until(lambda task=task: fleet.client.find(task)) for task in tasks]
    assert jobs[0].id == jobs[1].id == fleet.client.find("k").id != jobs[2].id
    for job in jobs:
        job.prompts = plain(12)
        fleet.assert_whole(job)
    assert len(s3.content("out.jsonl").splitlines()) == 12


def test_a_task_that_is_refused_becomes_a_failed_job_and_logs_no_prompt(fleet, send, tmp_path):
    controller = fleet.controller()
    tasks = {
        "did you mean `priority`": send(rows_of(["a secret"]), priorty=1),
        "s3:// address or a list": send(str(tmp_path / "a-file-of-the-controller")),
        "takes no `allowed_local_media_path`": send(rows_of(["a secret"]), allowed_local_media_path=str(tmp_path)),
        "again on line 2": send(rows_of(["a secret"]) * 2),
        "no such object": send(f"{fleet.variables['WARMBATCH_STORE']}/absent.jsonl"),
    }
    for said, task in tasks.items():
        status = until(lambda task=task: fleet.client.find(task)).wait(TIMEOUT)
        assert (status.state, said in status.error) == ("failed", True)
    assert "secret" not in controller.log.read_text()


def test_a_task_survives_the_death_of_the_controller_that_took_it(fleet, send):
    task = send(rows_of(plain(12)))
    assert fleet.controller(DIE_BEFORE="manifest.json").wait(TIMEOUT) == -9
    (tag,) = fleet.redis.zrange("warmbatch:unacked_index", 0, -1)
    fleet.redis.zadd("warmbatch:unacked_index", {tag: 1})  # As if it had been taken long ago.
    fleet.controller()
    fleet.worker()
    until(lambda: fleet.client.find(task).status().state == "completed")
    assert [result.text for result in fleet.client.find(task).results()] == plain(12)
