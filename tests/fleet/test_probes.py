"""Health, readiness, metrics and logs."""

import http.client
import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.fleet import TIMEOUT, plain, until
from warmbatch.errors import safe_message
from warmbatch.fleet import queues
from warmbatch.fleet.redis.broker import Broker
from warmbatch.local.servers import free_port

pytestmark = pytest.mark.slow


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_worker_that_fails_its_self_check_ends_without_a_shard_and_says_why(local_fleet):
    local_fleet.controller()
    job = local_fleet.submit(plain(4))
    worker = local_fleet.worker("--served-model-name", "echo", model="wrong")
    assert worker.wait(TIMEOUT) == 2
    assert not worker.events("worker_ready")
    until(lambda: "use --hpu-mode lazy" in (job.status().waiting_for or ""))
    assert local_fleet.attempts(job) == []


def test_a_worker_is_healthy_while_it_loads_and_takes_work_only_when_ready(local_fleet):
    fleet, port, controller_port = local_fleet, free_port(), free_port()
    fleet.controller("--port", controller_port)
    worker = fleet.worker("--port", port, "--served-model-name", "echo", model="slow-to-load")
    job = fleet.submit([*plain(24), "a secret"])
    until(lambda: job.status().waiting_for == "a worker for echo to warm up")
    assert [get(port, path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 503, 404]
    until(lambda: metrics(controller_port).get(("warmbatch_unfinished_shards", "echo")) == 3)

    fleet.open_gate("loaded")
    fleet.assert_whole(job)
    until(lambda: metrics(port)["warmbatch_shards_total", "finished"] >= 3)
    counted = metrics(port)
    assert (counted["warmbatch_rows_total", "succeeded"], counted["warmbatch_tokens_total", "completion"]) == (25, 75)
    assert (counted["warmbatch_worker_ready",], counted["warmbatch_startup_seconds", "weights"]) == (1, 0.5)
    until(lambda: metrics(controller_port)["warmbatch_jobs_ended_total", "completed"] == 1)
    until(lambda: metrics(controller_port)["warmbatch_unfinished_shards", "echo"] == 0)
    text = get(port, "/metrics")[1] + get(controller_port, "/metrics")[1]
    exported = set(re.findall(r"# TYPE (warmbatch_(?!.*_created)\w+)", text))
    manual = (Path(__file__).parents[2] / "docs/reference/fleet/metrics.md").read_text()
    assert exported == set(re.findall(r"`(warmbatch_\w+)", manual))

    fleet.server.kill()
    until(lambda: worker.events("redis_lost"))
    assert [get(at, path)[0] for at in (port, controller_port) for path in ("/healthz", "/readyz")] == [200] * 4
    assert "secret" not in worker.log.read_text()


def test_a_stuck_engine_fails_the_health_check_and_then_gives_its_shards_up(local_fleet):
    fleet, port = local_fleet, free_port()
    fleet.controller()
    worker, job = fleet.worker("--port", port, "--stall-seconds", 1), fleet.submit(["hang"])
    until(lambda: "no progress" in get(port, "/healthz")[1])
    assert worker.wait(TIMEOUT) == 1
    assert [attempt.cause for attempt in fleet.attempts(job)] == ["The engine stopped making progress."]


def test_a_consumer_that_takes_nothing_while_messages_wait_is_stalled(redis_server):
    broker = Broker.at(redis_server.url)
    consumer = queues.CeleryConsumer(queues.shard_app(broker), "queue", "task", print, stalled_seconds=0.0)
    client = broker.client()
    consumer.check_queue(client)
    assert not consumer.is_stalled
    client.lpush("queue", "message")
    consumer.check_queue(client)
    time.sleep(0.01)
    assert consumer.is_stalled


def test_a_port_in_use_is_refused(local_fleet):
    worker = local_fleet.worker("--port", local_fleet.server.port)
    assert worker.wait(TIMEOUT) == 2
    assert "choose another --port" in worker.events("worker_failed")[0]["message"]


def test_a_librarys_message_is_not_logged():
    with pytest.raises(ValueError, match="a secret") as caught:
        int("a secret")
    assert re.fullmatch(r"ValueError at test_probes.py:\d+\.", safe_message(caught.value))
