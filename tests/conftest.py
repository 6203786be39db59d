import json
import os
import sys
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck, settings

from support.batches import write_batch

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
for variable in [name for name in os.environ if name.startswith("WARMBATCH_")]:
    del os.environ[variable]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from support.models import save_model

    return save_model(tmp_path_factory.mktemp("model"))


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    stats: dict | None = None


@pytest.fixture
def warmbatch(monkeypatch, capsys):
    """The command, in this process, so that torch is imported once."""
    from warmbatch.cli.app import main

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["warmbatch", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(int(ended.value.code or 0), *capsys.readouterr())

    return call


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(warmbatch, tmp_path, output, model_folder):
    """`warmbatch run` on the rows, in float32, into `output`."""

    def call(rows, *flags, model=model_folder):
        stats = tmp_path / "stats.json"
        stats.unlink(missing_ok=True)
        batch = write_batch(tmp_path / "batch.jsonl", rows)
        named = ["--model", model] if model else []
        outcome = warmbatch("run", batch, "-o", output, "--stats", stats, "--dtype", "float32", *named, *flags)
        outcome.stats = json.loads(stats.read_text()) if stats.exists() else None
        return outcome

    return call
