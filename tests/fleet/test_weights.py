"""Real workers that follow published weights, or have adapters for rows to choose."""

import json
import shutil

import pytest

from support.batches import completion, line
from support.fleet import until
from support.models.adapters import peft_tokens, save_loras
from support.models.decoders import save_model, tiny_model
from support.workers import prompt_of, stock_tokens
from warmbatch import Client, Refused
from warmbatch.fleet.redis.registry import WorkerGroup
from warmbatch.jobs.records import FORMAT, JobRecord, ModelPin, StoredOptions, TokenLimits

ROWS = [(7, 12), (70, 8), (30, 3)]
REAL = "--served-model-name", "policy", "--dtype", "float32", "--threads", 1


def rows(model="policy", times=1):
    asked = [completion(prompt_of(n), max_tokens=most, return_token_ids=True, model=model) for n, most in ROWS]
    return [json.loads(line(f"{model}-{at}", body)) for at, body in enumerate(asked * times)]


def answered(job):
    """Its tokens, and the weights that its results name."""
    assert job.wait(120).state == "completed"
    results = list(job.results())
    return [r.line["response"]["body"]["choices"][0]["token_ids"] for r in results], {r.weights for r in results}


@pytest.mark.slow
def test_a_training_loop_gives_a_waiting_worker_one_set_of_weights_after_another(local_fleet, warmbatch, tmp_path):
    fleet, client = local_fleet, local_fleet.client
    expected = [stock_tokens(tiny_model(seed=seed), ROWS) for seed in range(3)]
    (save_model(skeleton := tmp_path / "skeleton") / "model.safetensors").unlink()
    fleet.controller()
    worker = fleet.worker(*REAL, "--wait-for-weights", "--max-num-seqs", 2, model=skeleton, main="warmbatch")
    early = client.submit(rows())
    until(lambda: [each.phase for each in client.workers()] == ["waiting for weights"])
    assert early.status().rows.succeeded == 0

    first = client.publish_weights("policy", tiny_model(seed=0).state_dict())
    assert answered(early) == (expected[0], {first})

    folder = save_model(tmp_path / "step-1", seed=1)
    second = warmbatch("weights", "publish", folder, "--model", "policy").out.strip()
    # Their shards take turns on the one worker.
    old, new = (client.submit(rows(times=3), shard_rows=2, revision=revision) for revision in (first, None))
    assert (answered(old), answered(new)) == ((expected[0] * 3, {first}), (expected[1] * 3, {second}))
    assert new.status().model.version == second

    lacking = dict(list(tiny_model(seed=2).state_dict().items())[:-3])
    broken = client.publish_weights("policy", lacking)
    assert answered(client.submit(rows())) == (expected[1], {second})
    until(lambda: broken in str(client.workers()[0].last_failure))
    for revision in (broken, "w-" + "0" * 16):
        status = client.submit(rows(), revision=revision).wait(120)
        assert (status.state, revision in status.error) == ("failed", True)

    assert warmbatch("weights", "remove", broken, "--model", "policy").status == 0
    listed = warmbatch("weights", "list", "--model", "policy").out.splitlines()
    assert [text.split()[0] for text in listed] == ["VERSION", second, first]
    assert (len(worker.events("worker_ready")), worker.poll()) == (1, None)


@pytest.mark.slow
def test_rows_choose_adapters_from_the_client_and_through_the_api(local_fleet, model_folder, tmp_path):
    fleet, loras = local_fleet, save_loras(tmp_path / "loras")
    fleet.controller()
    fleet.worker(*REAL, *(f"--adapter={k}={v}" for k, v in loras.items()), model=model_folder, main="warmbatch")
    asked, expected = rows("tall") + rows(), peft_tokens(loras["tall"], ROWS) + peft_tokens(None, ROWS)
    found, weights = answered(fleet.client.submit(asked, model="policy", adapters=["tall"]))
    assert (found, len(weights)) == (expected, 2)

    remote = Client(
        url=fleet.serve("--model", "policy", "--adapter", "tall=policy", WARMBATCH_API_KEY="key").url, api_key="key"
    )
    assert answered(remote.submit(asked)) == (found, weights)
    with pytest.raises(Refused, match="not served here"):
        remote.submit(asked, model="policy", adapters=["all"])
    unknown = fleet.client.submit(asked, model="policy", adapters=["tall", "short"])
    until(lambda: "the adapter short" in (unknown.status().waiting_for or ""))


def test_weights_that_a_job_needs_stay_and_bad_ones_are_not_published(local_fleet, warmbatch, model_folder, tmp_path):
    client = local_fleet.client
    version = client.publish_weights("policy", model_folder)
    assert client.publish_weights("policy", shutil.copytree(model_folder, tmp_path / "copy")) == version
    job = client.submit(rows(), revision=version)
    assert job.id in warmbatch("weights", "remove", version, "--model", "policy").err
    assert "has no weights" in warmbatch("weights", "remove", "../..", "--model", "policy").err
    cases = {"check the path": tmp_path / "none", "is an adapter": save_loras(tmp_path)["all"], "state_dict": {"a": 1}}
    for cause, weights in cases.items():
        with pytest.raises(Refused, match=cause):
            client.publish_weights("policy", weights)


def test_a_job_stays_with_workers_that_can_have_its_weights_and_adapters():
    def takes(options, pin=None, **own):
        job = JobRecord(FORMAT, "id", 0, "input", "m", "", 0, 1, TokenLimits(), options=options)
        return WorkerGroup("m", "main", "base", "float32", "planned", "", FORMAT, **own).mismatch(job, pin) is None

    version = "w-" + "1" * 16
    pin = ModelPin(version, "float32", "planned", 0, base_version="base")
    assert takes(StoredOptions(), pin, follows_weights=True) and takes(
        StoredOptions(revision=version), follows_weights=True
    )
    assert not takes(StoredOptions(), pin) and not takes(StoredOptions(revision=version))
    assert not takes(
        StoredOptions(), ModelPin(version, "float32", "planned", 0, base_version="other"), follows_weights=True
    )
    pin = ModelPin("base", "float32", "planned", 0, adapters={"a": "1"})
    assert [
        takes(StoredOptions(adapters=["a"]), pin, adapters=own) for own in ((), (("a", "2"),), (("a", "1"), ("b", "3")))
    ] == [
        False,
        False,
        True,
    ]
