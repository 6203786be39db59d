import gc
import json
import os
import sys
import uuid
from dataclasses import dataclass

import boto3
import pytest
from hypothesis import HealthCheck, settings

from support import servers
from support.batches import read_lines, write_batch
from support.fleet import Fleet
from support.recipes import RecipeHarness
from warmbatch.models import resolve
from warmbatch_worker.checkpoints.source import ModelSource

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
for variable in [name for name in os.environ if name.startswith("WARMBATCH_")]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hide the libraries that the test modules import from the garbage collector.

    Their millions of objects live as long as the process, and each full collection would spend a second on them.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.collect()  # This reports what the tests left open, and lets the exit skip libraries that were imported late.
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from support.models.decoders import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@dataclass
class CommandResult:
    status: int
    out: str
    err: str
    stats: dict | None = None


@pytest.fixture
def warmbatch(monkeypatch, capsys):
    """Return a function that runs the command in this process, so that torch is imported only once."""
    from warmbatch.cli.app import main

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["warmbatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return CommandResult(int(ended.value.code or 0), *capsys.readouterr())

    return call


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(warmbatch, tmp_path, output, model_folder):
    """Return a function that calls `warmbatch run` on Batch rows, in float32, into `output`."""

    def call(rows, *flags, model=model_folder):
        stats = tmp_path / "stats.json"
        stats.unlink(missing_ok=True)
        batch = write_batch(tmp_path / "batch.jsonl", rows)
        named = ["--model", model] if model else []
        outcome = warmbatch("run", batch, "-o", output, "--stats", stats, "--dtype", "float32", *named, *flags)
        outcome.stats = json.loads(stats.read_text()) if stats.exists() else None
        return outcome

    return call


@pytest.fixture
def ask(warmbatch, tmp_path, model_folder):
    """Return a function that calls `warmbatch run` on a table, in float32."""

    def call(table, *flags, to="out.jsonl", model=model_folder):
        (stats := tmp_path / "stats.json").unlink(missing_ok=True)
        output = to if "://" in to else f"{tmp_path}/{to}"
        outcome = warmbatch(
            "run", table, "-o", output, "--stats", stats, "--dtype", "float32", "--model", model, *flags
        )
        outcome.stats = json.loads(stats.read_text()) if stats.exists() else None
        outcome.rows = read_lines(tmp_path / to) if outcome.stats and to == "out.jsonl" else None
        return outcome

    return call


@pytest.fixture
def harness(warmbatch, tmp_path, monkeypatch):
    harness = RecipeHarness(warmbatch, tmp_path)
    monkeypatch.setattr(resolve, "require", lambda *_: None)  # The faked model needs no torch.
    monkeypatch.setattr(resolve, "start_worker", harness.start_worker)
    monkeypatch.setattr(resolve, "find_model", lambda name, revision, *_: ModelSource(name, revision or "v1"))
    return harness


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(scope="session")
def minio_client(minio_port):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_only_s3_at(minio_port, monkeypatch)
        return boto3.session.Session().client("s3")


def use_only_s3_at(port, monkeypatch):
    """Replace the developer's own AWS settings with those of a server on loopback."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": servers.ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3(minio_port, minio_client, monkeypatch):
    """Yield a proxy in front of a fresh bucket. Set its `fault` to make S3 misbehave; its `client` goes around it."""
    with servers.proxy(minio_port) as proxy:
        use_only_s3_at(proxy.server_port, monkeypatch)
        proxy.client = minio_client
        proxy.bucket = uuid.uuid4().hex
        proxy.url = f"s3://{proxy.bucket}"
        proxy.client.create_bucket(Bucket=proxy.bucket)
        proxy.content = lambda key: proxy.client.get_object(Bucket=proxy.bucket, Key=key)["Body"].read()
        yield proxy


@pytest.fixture
def redis_server(tmp_path):
    with servers.Redis(tmp_path / "redis") as server:
        yield server


def open_fleet(folder, store, server, monkeypatch):
    with Fleet(folder, store, server) as fleet:
        for name, value in fleet.variables.items():
            monkeypatch.setenv(name, value)
        yield fleet


@pytest.fixture
def fleet(tmp_path, redis_server, s3, monkeypatch):
    """Yield a fleet that has no process yet, with its store in S3."""
    yield from open_fleet(tmp_path, f"{s3.url}/store", redis_server, monkeypatch)


@pytest.fixture
def local_fleet(tmp_path, redis_server, monkeypatch):
    """Yield a fleet that has no process yet, with its store in a shared directory."""
    yield from open_fleet(tmp_path, tmp_path / "store", redis_server, monkeypatch)
