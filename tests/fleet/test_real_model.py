"""The fleet with nothing faked."""

import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import safetensors.torch
import torch

from support import servers
from support.batches import answers, chat, completion, write_batch
from support.fleet import TIMEOUT, rows_of, until
from support.models.decoders import save_model
from warmbatch import Client, Refused

pytestmark = pytest.mark.slow


def test_one_command_starts_a_fleet_that_answers_as_run_does(run, output, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers.require("minio")
    servers.require("valkey-server", "redis-server")
    rows = [chat(f"Row {at}", temperature=at % 2, max_tokens=3 + at) for at in range(20)] + [chat("long " * 999)]
    assert run(rows).status == 3
    other = save_model(tmp_path / "other")
    folder, program = tmp_path / "a trial", [sys.executable, "-m", "warmbatch"]
    command = [*program, "up", "--s3", "--folder", folder, "--model", model_folder, "--model", other]
    with subprocess.Popen(command, env=os.environ | {"WARMBATCH_DTYPE": "float32", "no_proxy": "127.0.0.1"}) as trial:
        try:
            until((folder / "env").exists)
            children = psutil.Process(trial.pid).children()
            submit = [*program, "submit", "batch.jsonl", "--model", str(model_folder), "--shard-rows", "3", "--wait"]
            script = f". 'a trial/env' && no_proxy=127.0.0.1 {shlex.join(submit)} -o fleet.jsonl"
            assert subprocess.run(["sh", "-c", script], cwd=tmp_path, timeout=2 * TIMEOUT).returncode == 3
            variables = dict(shlex.split(line)[1].split("=", 1) for line in (folder / "env").read_text().splitlines())
            (api,) = (child for child in children if "serve" in child.cmdline())
            url = f"http://127.0.0.1:{api.cmdline()[-1].removeprefix('--port=')}"
            job = Client(url=url, api_key=variables["WARMBATCH_API_KEY"]).submit(rows_of(["a"], model=str(other)))
            assert job.wait(TIMEOUT).rows.succeeded == 1
            with pytest.raises(Refused, match="needs a key"):
                Client(url=url).workers()
            assert [path.stat().st_mode & 0o077 for path in (folder, folder / "env", folder / "minio")] == [0, 0, 0]
            listening = [c for child in children for c in child.net_connections() if c.status == "LISTEN"]
            assert {connection.laddr.ip for connection in listening} - {"::1"} == {"127.0.0.1"}
        finally:
            trial.send_signal(signal.SIGINT)
    assert answers(tmp_path / "fleet.jsonl") == answers(output)
    assert (trial.returncode, len(children), [child for child in children if child.is_running()]) == (0, 6, [])


def test_nans_from_a_row_count_against_it_and_nans_from_the_weights_against_nobody(local_fleet, tmp_path, warmbatch):
    fleet, folder = local_fleet, save_model(tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][77] = torch.nan
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    fleet.lease = 20
    fleet.controller()
    batch = write_batch(tmp_path / "batch.jsonl", [completion([5, 77, 6], model=str(folder))])
    job = fleet.client.submit(batch)
    worker = fleet.worker("--dtype", "float32", model=folder, main="warmbatch")
    (cause,) = job.wait(2 * TIMEOUT).failures
    assert (cause.code, "NaN" in cause.message, worker.poll()) == ("worker_failed", True, None)
    assert {"NaN" in attempt.cause for attempt in fleet.attempts(job)} == {True}
    worker.terminate()
    worker.wait(TIMEOUT)

    job = fleet.client.submit(batch)
    weights["model.norm.weight"][0] = torch.nan
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert fleet.worker("--dtype", "float32", model=folder, main="warmbatch").wait(2 * TIMEOUT) == 1
    assert (len(fleet.attempts(job)), job.status().rows.failed) == (0, 0)
    assert warmbatch("workers").out.count("computed NaN") == 2
