import json

import pytest

from support import servers
from warmbatch import doctor as checkup
from warmbatch.local.servers import free_port


@pytest.fixture
def doctor(warmbatch):
    def call(*flags):
        outcome = warmbatch("doctor", "--json", *flags)
        outcome.states = {finding["check"]: finding["state"] for finding in json.loads(outcome.out)}
        outcome.said = {finding["check"]: finding["message"] for finding in json.loads(outcome.out)}
        return outcome

    return call


def test_all_is_well_and_nothing_is_left_behind(doctor, model_folder, tmp_path, s3):
    with servers.Redis(tmp_path / "redis") as redis:
        found = doctor("--model", model_folder, "--store", s3.url, "--broker", redis.url)
    assert (found.status, found.states) == (0, dict.fromkeys(["libraries", "device", "model", "store", "redis"], "ok"))
    assert ("torch 2." in found.said["libraries"], "planned engine" in found.said["model"]) == (True, True)
    assert [each["Key"] for each in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"]] == ["create-only-probe"]


def test_what_is_not_named_is_skipped(warmbatch):
    done = warmbatch("doctor")
    assert (done.status, [line.split()[0] for line in done.out.splitlines()]) == (0, ["ok"] * 2 + ["skipped"] * 3)


def test_every_fault_is_reported_in_one_go(doctor, model_folder, tmp_path, monkeypatch):
    (huge := tmp_path / "huge").mkdir()
    config = json.loads((model_folder / "config.json").read_text()) | {"intermediate_size": 10**10}
    (huge / "config.json").write_text(json.dumps(config))
    (huge / "model.safetensors").write_text("Never read.")
    (tmp_path / "file").touch()
    version = checkup.version
    monkeypatch.setattr(checkup, "version", lambda name: "4.1.0" if name == "transformers" else version(name))
    broker = f"redis://:secret@127.0.0.1:{free_port()}"
    found = doctor("--model", huge, "--store", tmp_path / "file/store", "--broker", broker)
    remedies = {
        "libraries": 'is 4.1.0; run pip install "transformers<6,>=4.55"',
        "model": "GiB free; use --disk-offload",
        "store": "--store",
        "redis": "check the server and --broker",
    }
    assert (found.status, found.states) == (1, dict.fromkeys(remedies, "failed") | {"device": "ok"})
    assert all(remedy in found.said[check] for check, remedy in remedies.items()), found.said
    assert "secret" not in found.out + found.err


def test_a_missing_card(doctor, model_folder):
    found = doctor("--device", "hpu", "--model", model_folder)
    assert (found.states["model"], "install Intel's Gaudi software" in found.said["device"]) == ("skipped", True)


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("maxmemory-policy allkeys-lru", "set maxmemory-policy to noeviction"),
        ("replicaof 127.0.0.1 {port}", "is a replica"),
        ("user default on nopass ~* +@all -eval", "let its user run INFO and scripts"),
    ],
)
def test_a_redis_that_answers_but_would_not_do(doctor, tmp_path, setting, said):
    with servers.Redis(tmp_path / "redis", setting) as redis:
        assert said in doctor("--broker", redis.url).said["redis"]


def test_a_store_that_does_not_let_it_delete(doctor, s3):
    s3.fault = lambda exchange: exchange.command == "DELETE" and exchange.refuse(403, "AccessDenied")
    found = doctor("--store", s3.url)
    assert (found.status, "AccessDenied" in found.said["store"]) == (1, True), found.said
