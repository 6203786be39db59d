"""Mixtures of experts in the planned engine, on the stand-in's fused kernel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import warmbatch_worker


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    tests = Path(__file__).parent
    paths = [tests / "standin", tests.parent, Path(warmbatch_worker.__file__).parents[1]]
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU")}
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PT_HPU_LAZY_MODE": "0", "INC_TARGET_DEVICE": "hpu"}
    command = [sys.executable, tests / "expert_jobs.py", tmp_path_factory.mktemp("experts")]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("variant", ["mixtral", "qwen3-moe"])
def test_the_fused_kernel_gives_transformers_tokens_and_nothing_compiles_after_the_warm_up(results, variant):
    job = results[variant]
    assert job["is_fused"]
    assert job["tokens"] == job["stock"]
    assert (job["compilations"], job["fallbacks"], job["graph_breaks"]) == (0, [], [])


def test_the_ranks_shares_add_up(results):
    assert results["split"] < 0.01


@pytest.mark.parametrize("scales", ["scalar", "const"])
def test_in_fp8_the_kernel_takes_the_scales_that_were_measured_on_the_dense_form(results, scales):
    found = results[scales]
    assert found["kind"] == "FusedFp8Experts"
    assert found["from_dense"] < 0.01 < found["from_original"] < 0.15


def test_experts_that_are_partly_in_fp8_stay_dense(results):
    assert results["partly"]["kind"] == "DenseExperts"
