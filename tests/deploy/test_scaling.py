"""The rendered pods as local processes, on the chart's own Redis and a real S3, scaled by the rendered trigger."""

import math
import sys

import pytest
import redis

from support import servers
from support.deploy.chart import render
from support.deploy.pods import Node
from support.fleet import TIMEOUT, Fleet, gated, until
from warmbatch.local.servers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")]

KEYS = {"AWS_ACCESS_KEY_ID": servers.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY}
SHORT = ["--lease-seconds=4"]


@pytest.fixture
def node(tmp_path, s3):
    pool = {"name": "echo", "model": "echo", "revision": "v1", "device": "cpu", "shardsPerWorker": 2, "maxReplicas": 3}
    values = {
        "store": f"{s3.url}/store",
        "s3": {"endpoint": f"http://127.0.0.1:{s3.server_port}"},
        "redis": {"port": free_port()},
        "port": free_port(),
        "controller": {"markBusyPods": False, "extraArgs": SHORT},
        "pools": [pool | {"extraArgs": [*SHORT, "--max-num-seqs=5"]}],
    }
    with Node(tmp_path, render(values=values), {"s3-keys": KEYS}) as node:
        node.hosts["wb-redis.default.svc.cluster.local"], node.port = "127.0.0.1", values["redis"]["port"]
        node.redis = node.start("Deployment", "redis", "127.0.0.1")
        (tmp_path / "client").mkdir()
        broker = f"redis://127.0.0.1:{node.port}/0?password_file={tmp_path}/wb-redis/password"
        node.fleet = Fleet(tmp_path / "client", values["store"], node, broker)
        node.controller = node.start("Deployment", "controller")
        until(lambda: node.controller.passes("startup"))
        yield node


class Scaler:
    """KEDA's formula, without its waits."""

    def __init__(self, node):
        self.node, self.spec, self.workers = node, node.manifests["ScaledObject", "pool-echo"]["spec"], []
        (trigger,) = self.spec["triggers"]
        (source,) = node.manifests["TriggerAuthentication", "redis"]["spec"]["secretTargetRef"]
        self.asked, login = (
            trigger["metadata"],
            {source["parameter"]: (node.folder / source["name"] / source["key"]).read_text()},
        )
        host, port = self.asked["address"].split(":")
        self.redis = redis.Redis(node.hosts[host], int(port), int(self.asked["databaseIndex"]), **login)

    def step(self, *_):
        length = self.redis.llen(self.asked["listName"])
        wanted = math.ceil(length / int(self.asked["listLength"])) * (length > int(self.asked["activationListLength"]))
        wanted = min(max(wanted, self.spec["minReplicaCount"]), self.spec["maxReplicaCount"])
        while len(self.workers) < wanted:
            self.workers.append(self.node.start("Deployment", self.spec["scaleTargetRef"]["name"].removeprefix("wb-")))
        while len(self.workers) > wanted:
            assert self.workers.pop().delete() == 0
        return wanted


def test_from_zero_and_back_with_a_worker_removed_mid_shard(node):
    scaler, fleet = Scaler(node), node.fleet
    until(lambda: node.controller.events("controller_leading"))
    assert scaler.step() == 0
    job = fleet.submit(gated(100))
    until(lambda: scaler.step() == 3)
    until(lambda: all(each.passes("startup") and each.events("shard_started") for each in scaler.workers))
    assert all(pod.passes(probe) for pod in (*scaler.workers, node.controller) for probe in ("readiness", "liveness"))
    (endpoint,) = node.manifests["PodMonitor", "metrics"]["spec"]["podMetricsEndpoints"]
    assert "warmbatch_worker_ready 1.0" in scaler.workers[0].get(endpoint["port"], endpoint["path"])

    removed = scaler.workers.pop(0)
    assert (removed.delete(), bool(removed.events("shard_handed_back"))) == (0, True)
    until(lambda: scaler.step() == 3 and scaler.workers[-1].passes("startup"))
    (node.folder / "gates/go").touch()
    fleet.assert_whole(job)
    until(lambda: scaler.step() == 0)

    test = node.start("Pod", "test")
    until(lambda: scaler.step() == 1)
    assert (test.wait(TIMEOUT), "1 succeeded" in test.log.read_text()) == (0, True)


def test_a_warm_worker_stays_live_through_outages_and_takes_up_new_credentials(node, s3):
    worker = node.start("Deployment", "pool-echo")
    until(lambda: worker.passes("startup"))
    job = node.fleet.submit(gated(10))
    until(lambda: job.status().rows.succeeded == 5)

    node.redis.kill()
    signers = []
    s3.fault = lambda exchange: signers.append(exchange.headers["Authorization"]) or exchange.hang_up()
    node.write("s3-keys", KEYS | {"AWS_ACCESS_KEY_ID": "rotated"})
    (node.folder / "gates/go").touch()
    until(lambda: worker.events("redis_lost") and any("Credential=rotated/" in each for each in signers))
    assert all(pod.passes(probe) for pod in (worker, node.controller) for probe in ("readiness", "liveness"))

    node.write("s3-keys", KEYS)
    node.write("wb-redis", {"password": "another $one\n"})
    node.start("Deployment", "redis", "127.0.0.1")
    s3.fault = lambda exchange: False
    node.fleet.assert_whole(job)
    until(lambda: worker.events("redis_back"))
    node.fleet.assert_whole(node.fleet.submit(gated(10)))
    assert (worker.poll(), len(worker.events("worker_ready"))) == (None, 1)
