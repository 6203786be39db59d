"""What the chart renders, and what it refuses."""

import json
import os
import re

import boto3
import pytest
import typer.main
import yaml
from prometheus_client import generate_latest

from support.deploy.chart import ROOT, call, helm, pod_of, render
from warmbatch.cli.app import app
from warmbatch.fleet.metrics import ControllerMetrics, WorkerMetrics
from warmbatch.fleet.redis.broker import Broker
from warmbatch.fleet.schedules.declared import read_declared
from warmbatch.models.worker_options import WorkerOptions

POOL = {"name": "a", "model": "team/model", "revision": "abc"}


def container(manifests, name, kind="Deployment"):
    return pod_of(manifests[kind, name])["containers"][0]


def variables_of(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container["env"]}


def secret_at(manifest, path):
    """Return the name of the Secret and the key that a pod finds at a path."""
    pod, (folder, _, key) = pod_of(manifest), path.rpartition("/")
    (name,) = (each["name"] for each in pod["containers"][0]["volumeMounts"] if each["mountPath"] == folder)
    (volume,) = (each for each in pod["volumes"] if each["name"] == name)
    return volume["secret"]["secretName"], key


def parsed_flags(container):
    name, *arguments = container["args"]
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("base", ["gaudi", "cuda", "cpu"])
def test_it_lints_and_every_flag_is_one_of_the_commands(base):
    helm("lint", "--strict", base=base)
    manifests = render(base, {"poolDefaults": {"calibrate": base == "gaudi"}})
    pods = [
        pod_of(each)["containers"][0] for (kind, _), each in manifests.items() if kind in ("Deployment", "Job", "Pod")
    ]
    commands, seen = typer.main.get_command(app).commands, set()
    for name, *arguments in (pod["args"] for pod in pods if "command" not in pod):
        commands[name].make_context(name, arguments)
        seen.add(name)
    assert seen == {"worker", "controller", "submit", *{"gaudi": ["calibrate"], "cuda": ["serve"], "cpu": []}[base]}


def test_the_values_in_the_manual_are_ten_lines_that_give_gaudi_workers():
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/reference/fleet/kubernetes.md").read_text(), re.DOTALL)[1]
    assert (text, len(text.splitlines())) == ((ROOT / "helm/ci/gaudi.yaml").read_text(), 10)
    worker = container(render("gaudi", {"poolDefaults": {"tensorParallel": 2}}), "pool-llama")
    assert worker["resources"]["limits"] == {"habana.ai/gaudi": 2, "hugepages-2Mi": "8800Mi"}
    assert {"--device=hpu", "--quantize=fp8", "--tensor-parallel=2"} <= set(worker["args"])
    assert worker["startupProbe"]["periodSeconds"] * worker["startupProbe"]["failureThreshold"] == 7200


def test_with_a_sample_a_pool_is_calibrated_without_fp8_too():
    manifests = render("cpu", {"pools": [POOL | {"calibrate": True, "sample": "s3://b/sample.jsonl"}]})
    (job,) = (each for (kind, _), each in manifests.items() if kind == "Job")
    name, *arguments = pod_of(job)["containers"][0]["args"]
    parsed = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert (name, parsed["input_file"], parsed["quantize"]) == ("calibrate", "s3://b/sample.jsonl", None)


def test_a_pool_overrides_its_defaults_even_with_nothing():
    defaults = {"fp8": True, "minReplicas": 2, "device": "cpu"}
    own = {"fp8": False, "minReplicas": 0, "resources": {"limits": {"cpu": 1}}}
    manifests = render(values={"poolDefaults": defaults, "pools": [POOL | own]})
    worker = container(manifests, "pool-a")
    assert ("--quantize=fp8" in worker["args"], manifests["ScaledObject", "pool-a"]["spec"]["minReplicaCount"]) == (
        False,
        0,
    )
    assert worker["resources"] == {"limits": {"cpu": 1, "memory": "8Gi"}, "requests": {"memory": "8Gi"}}


def test_a_vllm_pool_has_its_image_and_its_arguments_word_for_word():
    words = ["--speculative-config", '{"method": "mtp", "note": "it\'s"}']
    worker = container(render(values={"pools": [POOL | {"engine": "vllm", "vllmArgs": words}]}), "pool-a")
    given = typer.main.get_command(app).commands["worker"].make_context("worker", worker["args"][1:]).params
    assert "/warmbatch-gaudi-vllm:" in worker["image"]
    assert WorkerOptions(engine=given["engine"], vllm_args=given["vllm_args"]).settings().vllm_args == tuple(words)


def test_a_users_text_stays_text():
    name = 'a: b\n#"$(POD_IP)'
    manifests = render(values={"pools": [POOL | {"servedName": name}]})
    assert f"--served-model-name={name.replace('$', '$$')}" in container(manifests, "pool-a")["args"]
    assert manifests["ScaledObject", "pool-a"]["spec"]["triggers"][0]["metadata"]["listName"].endswith(f":{name}")


def test_the_controller_takes_the_declared_schedules_as_they_were_written(tmp_path):
    recipe = "name: r\nsource: s3://b/d.csv\nmodel: m\nsteps: [generate: {column: a, prompt: '{{ doc }} <é😀> $(X)'}]\n"
    job = {"input": "s3://b/{{ run.date }}.csv", "options": {"model": "m", "prompt": "{{ t }}", "limit": 5_000_000}}
    job["options"]["json_schema"] = '{"properties": {"why": {}, "answer": {}}}'
    schedules = [
        {"name": "a", "cron": "30 2 * * *", "recipe": recipe, "catchUp": 0},
        {"name": "b", "cron": "@daily"} | job,
    ]
    manifests = render(values={"schedules": schedules})
    (file := tmp_path / "schedules.yaml").write_text(manifests["ConfigMap", "schedules"]["data"][file.name])
    first, second = read_declared(str(file)).values()
    assert (first.recipe_file.text, first.catch_up, second.input, second.options["limit"]) == (
        recipe,
        0,
        job["input"],
        5e6,
    )
    assert list(second.options["json_schema"]["properties"]) == ["why", "answer"]
    pods = [each["Deployment", "controller"]["spec"]["template"] for each in (manifests, render())]
    assert pods[0] != pods[1]


def test_the_ingress_leads_to_the_api_which_offers_each_pools_model():
    manifests = render("cuda")
    (rule,), service = manifests["Ingress", "api"]["spec"]["rules"], manifests["Service", "api"]
    assert rule["http"]["paths"][0]["backend"]["service"]["name"] == service["metadata"]["name"]
    assert service["spec"]["selector"] == manifests["Deployment", "api"]["spec"]["template"]["metadata"]["labels"]
    api, (allowed,) = container(manifests, "api"), manifests["NetworkPolicy", "api"]["spec"]["ingress"]
    assert {"--model=large", "--model=e5", "--alias=gpt-4o-mini=large", "--port=8000"} <= set(api["args"])
    assert (api["ports"], allowed) == ([{"name": "http", "containerPort": 8000}], {"ports": [{"port": 8000}]})
    assert not [name for _, name in render() if name == "api"]


def test_workers_and_keda_reach_the_same_sentinels():
    redis = {
        "host": "s.data.svc",
        "port": 26379,
        "database": 3,
        "username": "a@b",
        "sentinelMaster": "main",
        "tls": True,
    }
    manifests = render(values={"redis": redis})
    broker = Broker.at(variables_of(container(manifests, "controller"))["WARMBATCH_BROKER"])
    assert (str(broker), broker.username, broker.options) == (
        "sentinels://s.data.svc:26379/3",
        "a@b",
        {"master_name": "main"},
    )
    (trigger,) = manifests["ScaledObject", "pool-small"]["spec"]["triggers"]
    wanted = {"addresses": "s.data.svc:26379", "sentinelMaster": "main", "enableTLS": "true", "databaseIndex": "3"}
    assert (trigger["type"], wanted.items() <= trigger["metadata"].items()) == ("redis-sentinel", True)
    assert ("Deployment", "redis") not in manifests


def test_workers_and_keda_have_the_sentinels_own_login():
    redis = {"host": "s.data.svc", "sentinelMaster": "main", "sentinelUsername": "a&b+c", "sentinelSecret": "watch"}
    manifests = render(values={"redis": redis})
    options = Broker.at(variables_of(container(manifests, "pool-small"))["WARMBATCH_BROKER"]).options
    assert secret_at(manifests["Deployment", "pool-small"], options["sentinel_password_file"]) == ("watch", "password")
    (trigger,) = manifests["ScaledObject", "pool-small"]["spec"]["triggers"]
    login = manifests["TriggerAuthentication", "redis"]
    assert options["sentinel_username"] == trigger["metadata"]["sentinelUsername"] == "a&b+c"
    assert trigger["authenticationRef"]["name"] == login["metadata"]["name"]
    assert login["spec"]["secretTargetRef"] == [{"parameter": "sentinelPassword", "name": "watch", "key": "password"}]


@pytest.mark.parametrize("sts", ["", "https://login.example"])
def test_the_address_of_s3_is_not_where_a_role_logs_in(monkeypatch, sts):
    manifests = render(values={"s3": {"endpoint": "https://s3.example", "stsEndpoint": sts, "region": "eu-west-1"}})
    given = {name: value for name, value in variables_of(container(manifests, "controller")).items() if "AWS" in name}
    monkeypatch.setattr(os, "environ", given | {"AWS_CONFIG_FILE": os.devnull})
    session = boto3.session.Session("key", "secret")
    addresses = [session.client(service).meta.endpoint_url for service in ("s3", "sts")]
    assert addresses == ["https://s3.example", sts or "https://sts.eu-west-1.amazonaws.com"]


def test_every_pod_that_uses_s3_trusts_its_private_authority():
    manifests = render("cuda", {"s3": {"tlsSecret": "s3-ca"}})
    for key in [("Deployment", name) for name in ("controller", "api", "pool-large")] + [("Pod", "test")]:
        path = variables_of(pod_of(manifests[key])["containers"][0])["AWS_CA_BUNDLE"]
        assert secret_at(manifests[key], path) == ("s3-ca", "ca.crt")


def test_eight_gaudi_pods_fit_the_huge_pages_that_intel_reserves_on_a_node():
    asked = container(render("gaudi"), "pool-llama")["resources"]["limits"]["hugepages-2Mi"]
    assert 8 * int(asked.removesuffix("Mi")) <= 160 * 220


def test_the_controller_has_its_webhooks_its_limits_and_the_hubs_token():
    settings = {"webhooksSecret": "hooks", "workMemoryMiB": 1024, "workTimeout": "90m"}
    manifests = render("gaudi", {"controller": settings})
    controller = container(manifests, "controller")
    flags, variables = parsed_flags(controller), variables_of(controller)
    assert secret_at(manifests["Deployment", "controller"], flags["webhooks"]) == ("hooks", "webhooks.yaml")
    assert (flags["work_memory"], flags["work_timeout"]) == (1024, "90m")
    assert variables["HF_TOKEN"] == {"secretKeyRef": {"name": "hub-token", "key": "HF_TOKEN"}}
    assert variables["HF_TOKEN"] == variables_of(container(manifests, "pool-llama"))["HF_TOKEN"]
    assert variables["HF_HOME"].startswith("/scratch/")


def test_by_default_the_controller_has_the_commands_limits_and_room_for_several_children():
    controller = container(render(), "controller")
    flags, defaults = parsed_flags(controller), parsed_flags({"args": ["controller"]})
    for name in ("webhooks", "work_memory", "work_timeout"):
        assert flags[name] == defaults[name]
    assert int(controller["resources"]["limits"]["memory"].removesuffix("Gi")) * 1024 >= 3 * flags["work_memory"]
    assert "HF_TOKEN" not in variables_of(controller)


def test_the_manuals_limits_for_teams_reach_the_api():
    manual = (ROOT / "docs/reference/fleet/kubernetes.md").read_text()
    values = yaml.safe_load(re.search(r"```yaml\n(api:.*?)```", manual, re.DOTALL)[1])
    flags = parsed_flags(container(render(values=values), "api"))
    limits = [flags[name] for name in ("max_queued_rows", "max_stored_bytes", "max_requests_per_minute")]
    assert limits == [2_000_000, 50_000_000_000, 600]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"stroe": "x"}, "stroe"),
        ({"redis": {"hots": "x"}}, "hots"),
        ({"pools": [POOL | {"maxReplica": 3}]}, "maxReplica"),
        ({"pools": [POOL | {"device": "hpu"}]}, "gaudi"),
        ({"pools": [POOL | {"resources": {"limit": {}}}]}, "limit"),
        ({"pools": []}, "Add a pool"),
        ({"pools": [POOL, POOL]}, "has the name of another"),
        ({"pools": [POOL | {"revision": ""}]}, "needs a revision"),
        ({"pools": [POOL | {"model": "s3://b/m"}]}, "only for hub models"),
        ({"pools": [POOL | {"calibrate": True}]}, "calibrate without fp8"),
        ({"pools": [POOL | {"sample": "s3://b/sample.jsonl"}]}, "sample without calibrate"),
        ({"pools": [POOL | {"sample": "s3://b/s.jsonl", "calibrate": True, "engine": "padded"}]}, "engine to auto"),
        ({"pools": [POOL | {"vllmArgs": ["--x"]}]}, "vllmArgs without engine vllm"),
        ({"pools": [POOL | {"engine": "vllm", "fp8": True}]}, "QUANT_CONFIG"),
        ({"pools": [POOL | {"engine": "vllm", "device": "cuda"}]}, "needs an image"),
        ({"pools": [POOL | {"engine": "padded", "dataParallel": 2}]}, "give each pod one copy"),
        ({"redis": {"host": "r", "sentinelSecret": "s"}}, "need redis.sentinelMaster"),
        ({"controller": {"workTimeout": "soon"}}, "workTimeout"),
        ({"controller": {"workMemoryMiB": "2Gi"}}, "workMemoryMiB"),
        ({"redis": {"tls": True}}, "for an external Redis"),
        ({"schedules": [{"name": "a", "cron": "@daily", "input": "s3://b/k", "catchup": 1}]}, "catchup"),
        ({"api": {"ingress": {"host": "a.example"}}}, "The API needs keys"),
        ({"api": {"existingSecret": "s", "aliases": {"a": "b"}}}, "which no pool serves"),
        ({"store": ""}, "Set store"),
        ({"image": {"registry": ""}}, "Set image.registry"),
    ],
)
def test_a_mistake_is_refused_by_name(values, said):
    refused = helm("template", "wb", values=values, check=False)
    assert (refused.returncode, said in refused.stderr) == (1, True), refused.stderr


@pytest.fixture(scope="module")
def monitoring():
    manifests = render()
    (board,) = map(json.loads, manifests["ConfigMap", "dashboard"]["data"].values())
    queries = [target["expr"] for panel in board["panels"] for target in panel["targets"]]
    return manifests["PrometheusRule", "alerts"]["spec"], queries


def test_every_metric_that_is_named_is_exported_and_every_alert_is_explained(monitoring):
    rules, queries = monitoring[0]["groups"][0]["rules"], monitoring[1]
    text = "".join(generate_latest(kind().registry).decode() for kind in (WorkerMetrics, ControllerMetrics))
    known = {*re.findall(r"# TYPE (\w+)", text), *(rule["record"] for rule in rules if "record" in rule)}
    named = set(re.findall(r"[\w:]*warmbatch_[\w:]+", " ".join([*queries, *(rule["expr"] for rule in rules)])))
    assert (named - known, len(named) > 10) == (set(), True)
    explained = re.findall(r"\| `(Warmbatch\w+)`", (ROOT / "docs/reference/fleet/kubernetes.md").read_text())
    assert explained == [rule["alert"] for rule in rules if "alert" in rule]


HEALTHY = {
    'warmbatch_controller_leading{instance="c"}': "1x90",
    'warmbatch_controller_last_pass_timestamp_seconds{instance="c"}': "0+60x90",
    'warmbatch_unfinished_shards{instance="c",model="m"}': "5x90",
    (READY := 'warmbatch_workers{instance="c",model="m",state="ready"}'): "1x90",
    (FAILED := 'warmbatch_workers{instance="c",model="m",state="failed"}'): "3x90",
    'warmbatch_worker_info{instance="w",model="m"}': "1x90",
    (GOOD := 'warmbatch_rows_total{instance="w",outcome="succeeded"}'): "0+100x90",
    (BAD := 'warmbatch_rows_total{instance="w",outcome="failed"}'): "0x90",
    (WRONG := 'warmbatch_schedule_failed{instance="c",schedule="s"}'): "0x90",
    (MISSED := 'warmbatch_schedule_missed_timestamp_seconds{instance="c",schedule="s"}'): "0x90",
    (LATE := 'warmbatch_late_compilations_total{instance="w"}'): "4x90",
    # A standby that once led.
    'warmbatch_schedule_failed{instance="old",schedule="s"}': "1x90",
    'warmbatch_controller_leading{instance="old"}': "0x90",
    'warmbatch_workers{instance="old",model="m",state="ready"}': "9x90",
}
TROUBLES = [
    ({}, []),
    ({WRONG: "1x90"}, ["ScheduleFailed"]),
    ({MISSED: "60x90"}, ["ScheduleMissed"]),
    ({GOOD: "7x90"}, ["JobStalled"]),
    ({BAD: "0+20x90"}, ["RowsFailing"]),
    ({LATE: "0+1x90"}, ["CompilingWhileServing"]),
    ({READY: "0x90"}, ["BacklogWithoutWorkers"]),
    ({READY: "0x90", FAILED: "0+1x90"}, ["BacklogWithoutWorkers", "WarmUpFailing"]),
    ({'warmbatch_controller_last_pass_timestamp_seconds{instance="c"}': "5x90"}, ["ControllerSilent"]),
]


def test_promtool_passes_the_queries_and_each_trouble_fires_its_alerts_alone(monitoring, tmp_path):
    rules, queries = monitoring
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    panels = {
        "groups": [{"name": "panels", "rules": [{"record": f"p{at}", "expr": q} for at, q in enumerate(queries)]}]
    }
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump(panels))
    call("promtool", "check", "rules", "rules.yaml", "panels.yaml", cwd=tmp_path)
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name.replace("{", '{job="default/wb-metrics",'), "values": values}
                for name, values in (HEALTHY | changes).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "80m",
                    "exp_samples": [{"labels": f'{{alertname="Warmbatch{name}"}}', "value": 1} for name in trigger],
                }
            ],
        }
        for changes, trigger in TROUBLES
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    call("promtool", "test", "rules", "tests.yaml", cwd=tmp_path)
