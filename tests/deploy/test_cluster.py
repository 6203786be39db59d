"""The chart against a real API server."""

import socket

import pytest
from cloudcoil.models.keda.v1alpha1 import ScaledObject, TriggerAuthentication
from cloudcoil.models.prometheus_operator.v1 import PodMonitor, PrometheusRule

from support import servers
from support.deploy.chart import helm, pod_of, render
from support.deploy.kubernetes import cluster_in
from support.fleet import Fleet, gated, until
from warmbatch.fleet.controller.pod_deletion_cost import COST

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster:
        install(cluster, "before-keda")
        for model in (ScaledObject, TriggerAuthentication):
            cluster.define("keda.sh", "v1alpha1", model)
        for model in (PodMonitor, PrometheusRule):
            cluster.define("monitoring.coreos.com", "v1", model)
        yield cluster


def install(cluster, namespace, base="cpu", values=None, check=True):
    flags = "--install", "--create-namespace", "--namespace", namespace, "--kubeconfig", cluster.config
    variables = {"HOME": str(cluster.config.parent / namespace)}
    return helm("upgrade", *flags, "wb", base=base, values=values, check=check, env=variables)


def listed(cluster, api, namespace, plural):
    return {each["metadata"]["name"]: each for each in cluster.ask(f"{api}/namespaces/{namespace}/{plural}")["items"]}


@pytest.mark.parametrize("base", ["gaudi", "cuda", "cpu"])
def test_it_installs_and_upgrades(cluster, base):
    calibrating = {"calibrate": base == "gaudi"}
    assert "helm test wb" in install(cluster, base, base, {"poolDefaults": calibrating}).stdout
    secrets, jobs = listed(cluster, "/api/v1", base, "secrets"), listed(cluster, "/apis/batch/v1", base, "jobs")
    install(cluster, base, base, {"image": {"tag": "next"}, "poolDefaults": calibrating | {"minReplicas": 1}})

    deployments = listed(cluster, "/apis/apps/v1", base, "deployments")
    scalers = listed(cluster, "/apis/keda.sh/v1alpha1", base, "scaledobjects")
    assert scalers.keys() == {name for name in deployments if "pool" in name} != set()
    for scaler in scalers.values():
        image = pod_of(deployments[scaler["spec"]["scaleTargetRef"]["name"]])["containers"][0]["image"]
        assert (scaler["spec"]["minReplicaCount"], image.endswith(f"warmbatch-{base}:next")) == (1, True)
    assert listed(cluster, "/api/v1", base, "secrets").get("wb-redis") == secrets.get("wb-redis")
    assert (len(jobs), jobs.keys() & listed(cluster, "/apis/batch/v1", base, "jobs").keys()) == (base == "gaudi", set())
    assert list(listed(cluster, "/apis/monitoring.coreos.com/v1", base, "prometheusrules")) == ["wb-alerts"]


def test_the_server_refuses_what_is_invalid(cluster):
    refused = install(
        cluster, "invalid", values={"poolDefaults": {"tolerations": [{"operator": "Maybe"}]}}, check=False
    )
    assert (refused.returncode, "Maybe" in refused.stderr) == (1, True)
    misspelt = {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": {"name": "x"}}
    misspelt["spec"] = render()["ScaledObject", "pool-small"]["spec"] | {"cooldown": 1}
    path = "/apis/keda.sh/v1alpha1/namespaces/invalid/scaledobjects?fieldValidation=Strict"
    assert b'unknown field \\"spec.cooldown' in cluster.request(path, misspelt)[1]


def test_replicas_are_fixed_until_keda_arrives(cluster):
    assert "replicas" not in render()["Deployment", "pool-small"]["spec"]
    assert (
        render(values={"poolDefaults": {"replicas": 3}}, apis=())["Deployment", "pool-small"]["spec"]["replicas"] == 3
    )
    assert not listed(cluster, "/apis/keda.sh/v1alpha1", "before-keda", "scaledobjects")
    assert "KEDA scales" in install(cluster, "before-keda").stdout


def test_all_pods_but_gaudis_meet_the_restricted_standard(cluster):
    cluster.ask(
        "/api/v1/namespaces",
        {"metadata": {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}},
    )
    for account in ("default", "wb-worker", "wb-controller", "wb-api"):
        cluster.ask("/api/v1/namespaces/strict/serviceaccounts", {"metadata": {"name": account}})
    for base in ("cpu", "cuda", "gaudi"):
        for (kind, name), manifest in render(base).items():
            if kind in ("Deployment", "Pod"):
                pod = {"metadata": {"name": "trial"}, "spec": pod_of(manifest)}
                status, reply = cluster.request("/api/v1/namespaces/strict/pods?dryRun=All", pod)
                assert status == (403 if name == "pool-llama" else 201), reply


def test_the_controller_marks_busy_pods_with_no_other_right(cluster, tmp_path):
    install(cluster, "marks")
    root, name = "/api/v1/namespaces/marks", socket.gethostname()
    if (
        cluster.request(
            f"{root}/pods", {"metadata": {"name": name}, "spec": pod_of(render()["Deployment", "pool-small"])}
        )[0]
        == 422
    ):
        pytest.skip("this machine's name cannot be a pod's")
    token = cluster.ask(f"{root}/serviceaccounts/wb-controller/token", {"spec": {}})["status"]["token"]
    assert [cluster.request(f"{root}/{each}", token=token)[0] for each in ("pods", "secrets")] == [403, 403]
    (account := tmp_path / "account").mkdir()
    (account / "token").write_text(token)
    (account / "namespace").write_text("marks")
    cluster.authority.cert_pem.write_to_path(account / "ca.crt")

    def cost():
        return cluster.ask(f"{root}/pods/{name}")["metadata"].get("annotations", {}).get(COST)

    with servers.Redis(tmp_path / "redis") as redis, Fleet(tmp_path, tmp_path / "store", redis) as fleet:
        api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster.port}
        fleet.controller("--service-account", account, **api)
        fleet.worker()
        job = fleet.submit(gated(4))
        until(lambda: cost() == "1")
        fleet.open_gate()
        fleet.assert_whole(job)
        until(lambda: cost() == "0")
