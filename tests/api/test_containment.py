"""One team's mistakes and appetite cost the others nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.fleet import TIMEOUT, plain, rows_of, until

pytestmark = pytest.mark.slow

# Each row stays within its budget, and takes a good part of a second.
SLOW = (
    "{% for a in text | list %}{% for b in text | list %}{% if a == b %}{% endif %}{% endfor %}{% endfor %}{{ text }}"
)
SLOW_ROWS = f"text\n{('x' * 500 + chr(10)) * 5000}".encode()


def table_job(team, content, **options):
    body = {"input_file_ids": [team.upload(content, "t.csv").id], "options": {"raw": True, "max_tokens": 2} | options}
    return team.http.post("/jobs", json=body)


def job_of(team, reply):
    return team.client.job(reply.json()["id"])


def children_of(process):
    return [each for each in psutil.Process(process.pid).children() if each.status() != psutil.STATUS_ZOMBIE]


def test_cancelling_ends_slow_templates_and_meanwhile_others_go_on(local_fleet, serve):
    controller = local_fleet.controller()
    local_fleet.worker()
    own = serve(local_fleet)
    search = own.other("new-key")
    slow = [job_of(search, table_job(search, SLOW_ROWS, prompt=SLOW, seed=seed)) for seed in range(5)]
    busy = until(lambda: len(children := children_of(controller)) == 2 and children)
    assert own.ended(own.create(rows_of(plain(3)))).request_counts.completed == 3
    assert {job.status().state for job in slow} == {"validating"}
    for job in reversed(slow):
        job.cancel()
    assert {job.wait(TIMEOUT).state for job in slow} == {"cancelled"}
    until(lambda: not any(child.is_running() for child in busy) and not list(local_fleet.store.list("working/")))


def test_a_standby_controller_takes_inputs_too(local_fleet, serve):
    controllers = [local_fleet.controller(), local_fleet.controller()]
    own = serve(local_fleet)
    for seed in range(4):
        table_job(own, SLOW_ROWS, prompt=SLOW, seed=seed)
    until(lambda: [len(children_of(each)) for each in controllers] == [2, 2])


def test_work_past_its_time_or_memory_fails_alone(local_fleet, serve, warmbatch, tmp_path):
    controller = local_fleet.controller("--work-timeout", 20, "--work-memory", 900)
    local_fleet.worker()
    own = serve(local_fleet)
    slow = job_of(own, table_job(own, SLOW_ROWS, prompt=SLOW))
    greedy = job_of(own, table_job(own, b"width\n1\n2000000000\n", prompt="{{ ('%' ~ width ~ 's') % 'a' }}"))
    greedy.wait(TIMEOUT)
    assert [(each.text, "failed on it" in (each.error or "")) for each in greedy.results()] == [
        ("a", False),
        (None, True),
    ]
    status = slow.wait(TIMEOUT)
    assert (status.state, "--work-timeout" in status.error, controller.poll()) == ("failed", True, None)


def test_an_input_that_keeps_killing_its_process_fails(local_fleet, serve):
    controller = local_fleet.controller()
    own = serve(local_fleet)
    job = job_of(own, table_job(own, SLOW_ROWS, prompt=SLOW))

    def has_ended():
        for child in children_of(controller):
            child.kill()
        return job.status().is_final

    until(has_ended)
    assert "processes ended while working on it" in job.status().error


def test_a_small_input_outlives_controllers_that_are_killed(local_fleet, serve):
    job = job_of(own := serve(local_fleet), table_job(own, SLOW_ROWS, prompt=SLOW))
    for attempts in range(1, 6):
        controller = local_fleet.controller()
        until(lambda: len(list(local_fleet.store.list("working/"))) == attempts or job.status().is_final)  # noqa: B023
        controller.kill()
    assert not job.status().is_final


def test_controllers_that_are_stopped_in_good_order_count_against_no_input(local_fleet, serve):
    controller = local_fleet.controller()
    table_job(serve(local_fleet), SLOW_ROWS, prompt=SLOW)
    until(lambda: children_of(controller))
    controller.terminate()
    assert (controller.wait(TIMEOUT), list(local_fleet.store.list("working/"))) == (0, [])


def test_batches_made_at_one_moment_share_the_queues_room(local_fleet, serve):
    ads = serve(local_fleet).other("ads-key")
    body = {
        "input_file_id": ads.upload(rows_of(plain(4))).id,
        "endpoint": "/v1/completions",
        "completion_window": "24h",
    }
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: ads.http.post("/batches", json=body), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 2 + [429] * 6
    local_fleet.controller()
    local_fleet.redis.flushall()
    until(lambda: ads.http.get("/team").json()["queued_rows"] == 8)


def test_stored_bytes_are_limited_until_something_is_deleted(local_fleet, serve):
    local_fleet.controller()
    own = serve(local_fleet, "--max-stored-bytes", 2500)
    search = own.other("new-key")
    first = search.upload(b"x" * 2000)
    with pytest.raises(openai.APIStatusError, match="may store 2,500 bytes and has 2,000") as refused:
        search.upload(b"x" * 1000)
    assert (refused.value.status_code, own.upload(b"x" * 1000).bytes) == (413, 1000)
    search.openai.files.delete(first.id)
    until(lambda: not list(local_fleet.store.list("teams/of/search/content/")))
    file = search.upload(rows_of(plain(9)))

    local_fleet.worker()
    batch = search.ended(search.create(file.id))
    until(lambda: not list(local_fleet.store.list("active/")))
    local_fleet.redis.flushall()  # As when the last measurement has expired.
    with pytest.raises(openai.APIStatusError, match="delete files or batches"):
        search.create(file.id)
    search.client.job(batch.id).delete()
    assert search.create(file.id).status == "validating"


def test_a_teams_rate_of_requests_is_limited(local_fleet, serve):
    own = serve(local_fleet, "--max-requests-per-minute", 1)
    search = own.other("new-key")
    first, second = search.http.get("/files"), search.http.get("/files")
    assert (first.status_code, second.status_code, own.http.get("/files").status_code) == (200, 429, 200)
    assert (second.json()["error"]["code"], 0 < int(second.headers["Retry-After"]) <= 60) == (
        "rate_limit_exceeded",
        True,
    )


def test_too_many_choices_are_refused_and_many_are_stored_once(local_fleet, serve):
    local_fleet.controller()
    own = serve(local_fleet)
    table = "text\n" + "\n".join(plain(40))
    refused = table_job(own, table.encode(), prompt="{{ text }}", choice=list(map(str, range(100_000))))
    assert (refused.status_code, "50,000" in refused.text) == (400, True)
    choices = [f"label {number}" for number in range(2000)]
    job = job_of(own, table_job(own, table.encode(), prompt="{{ text }}", choice=choices, shard_rows=10))
    until(lambda: job.status().state == "in_progress")
    assert local_fleet.store.size(f"jobs/{job.id}/shards/") < len(json.dumps(choices))
    local_fleet.worker()
    assert job.wait(TIMEOUT).rows.succeeded == 40
