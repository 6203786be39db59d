"""The planned engine on Gaudi's kernels. One process runs all the workers, and these tests read what it found."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PT_")}
    variables |= {"PT_HPU_LAZY_MODE": "0", "INC_TARGET_DEVICE": "hpu"}
    variables["PYTHONPATH"] = os.pathsep.join([variables["PYTHONPATH"], str(Path(__file__).parents[1])])
    command = [sys.executable, Path(__file__).with_name("planned_jobs.py"), tmp_path_factory.mktemp("planned")]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "is_fused"),
    [("compiled", True), ("qwen2", True), ("qwen3", True), ("offloaded", True), ("soft caps", False), ("plain", False)],
)
def test_a_job_gives_stock_tokens_and_neither_compiles_nor_falls_back(found, name, is_fused):
    job = found[name]
    assert job["tokens"] == job["stock"]
    assert (job["compilations"], job["fallbacks"]) == (0, [])
    assert ("sdpa_recomp_fwd" in job["operations"], "index_add" in job["operations"]) == (is_fused, False)


def test_images_give_stock_tokens_and_compile_nothing_at_a_known_size(found):
    job = found["images"]
    assert (job["tokens"], job["compilations"]) == (job["stock"], 0)


def test_fused_attention_is_refused_where_soft_caps_rule_it_out(found):
    assert "no soft caps, which gemma2 models need; leave out --use-flash-attention" in found["fused caps"]


def test_all_layers_and_shapes_share_two_traces_which_write_the_cache_in_place(found):
    assert (found["compiled"]["traces"], found["compiled"]["copied_inputs"]) == (2, 0)


def test_calibrated_scales_let_an_fp8_cache_hold_values_that_fail_the_agreement_check_without_them(found):
    calibrated = found["calibrated"]
    assert calibrated["variant"] == found["earlier"]["variant"] + ", cache fp8 calibrated"
    assert 4 * calibrated["block_bytes"] == found["earlier"]["block_bytes"]
    assert "of the original's tokens" in found["unscaled"]["refusal"]


def test_a_qwen_mixture_runs_in_fp8_by_default(found):
    assert found["mixture"]["engine"] == "planned"
    assert 0.3 < found["mixture"]["agreement"] < 1


def test_measurements_without_cache_scales_give_the_worker_that_jobs_were_pinned_to(found):
    assert found["resumed"] == found["earlier"]
    assert "cache" not in found["resumed"]["variant"]


@pytest.mark.parametrize(
    ("name", "layers", "kernel", "tolerance"),
    [
        ("fp8-tensor", 7, "fp8_gemm_v2", 0.1),
        ("fp8-channel experts", 16, "mixture_of_experts", 0.5),  # It runs in bfloat16.
        ("fp8-block experts", 16, "mixture_of_experts", 0.3),
    ],
)
def test_an_fp8_checkpoint_stays_in_fp8_within_the_range_of_gaudi_2(found, name, layers, kernel, tolerance):
    job = found[name]
    assert (job["form"], job["largest"]) == (["planned", "checkpoint in FP8", layers], 224)
    assert (job["compilations"], job["fallbacks"], kernel in job["operations"]) == (0, [], True)
    assert job["difference"] < tolerance
