"""FP8 through the real Neural Compressor, which simulates it on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.batches import answers, bodies, chat, write_batch
from support.fork_server import run_forked
from support.models.decoders import save_model

pytestmark = pytest.mark.slow

ROWS = [chat(f"Row {at}", max_tokens=12) for at in range(6)]
FP8 = ["--quantize", "fp8", "--min-agreement", 0.3]


@pytest.fixture
def config(tmp_path, monkeypatch):
    def write(**settings):
        (path := tmp_path / "quant.json").write_text(json.dumps(settings))
        monkeypatch.setenv("QUANT_CONFIG", str(path))

    return write


def test_it_calibrates_once_for_each_model_and_data_and_never_mixes_answers(run, output, tmp_path):
    assert run(ROWS).status == 0
    original = answers(output)
    first = run(ROWS, *FP8)
    worker = first.stats["worker"]
    assert ("Calibrating" in first.err, worker["engine"], worker["variant"][:3]) == (True, "padded", "fp8")
    assert (0.3 < worker["agreement"] < 1, first.stats["rows"]["reused"], answers(output) == original) == (
        True,
        0,
        False,
    )
    again = run(ROWS, *FP8, "--no-reuse")
    assert ("Calibrating" in again.err, again.stats["worker"]) == (False, worker)

    own = write_batch(tmp_path / "own.jsonl", [chat(f"Prompt {at}") for at in range(8)])
    others = [run(ROWS, *FP8, "--calibration-data", own), run(ROWS, *FP8, model=save_model(tmp_path / "other", seed=1))]
    assert ["on 8 prompts" in others[0].err, "Calibrating" in others[1].err] == [True, True]
    assert len({worker["variant"], *(other.stats["worker"]["variant"] for other in others)}) == 3


def test_a_model_that_agrees_too_little_is_not_served(run, output):
    refused = run(ROWS, "--quantize", "fp8", "--min-agreement", 1)
    assert (refused.status, "of the original's tokens" in refused.err, output.exists()) == (2, True, False)


def test_the_operators_config_turns_fp8_on_and_its_paths_are_not_used(run, config, tmp_path):
    config(
        mode="QUANTIZE",
        dump_stats_path=str(tmp_path / "theirs/x"),
        blocklist={"names": ["lm_head", "mlp", "[qko]_proj"]},
    )
    few = run(ROWS, "--min-agreement", 0).stats["worker"]
    config(mode="MEASURE", fp8_config="E5M2")
    coarse = run(ROWS, "--min-agreement", 0).stats["worker"]
    assert (few["agreement"] > coarse["agreement"], (tmp_path / "theirs").exists()) == (True, False)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"mode": "quantize"}, "in capitals"),
        ({"scale_metod": "maxabs_pow2"}, "'scale_metod'"),
        ({"scale_method": "best"}, "Neural Compressor failed"),
        ({"blocklist": {"names": ["."]}}, "none of this model's layers"),
    ],
)
def test_fp8_is_never_skipped_silently(run, config, settings, said):
    config(**settings)
    refused = run(ROWS)
    assert (refused.status, said in refused.err.splitlines()[-1]) == (2, True), refused.err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device", "hpu"], "install Intel's Gaudi software"),
        (["--reuse-cache"], "is for Gaudi"),
        (["--engine", "padded", "--static-shapes"], "is for the planned engine"),
        (["--engine", "planned", "--num-beams", 2], "it has no --num-beams"),
        (["--min-agreement", 0.5], "add --quantize fp8"),
        (["--bucket-internal"], "needs --bucket-size"),
        (["--reuse-cache", "--bucket-size", 64], "needs --bucket-internal"),
        (["--flash-attention-recompute"], "needs --use-flash-attention"),
        (["--quantize", "fp8", "--num-beams", 2, "--reuse-cache"], "In FP8"),
        (["--force-words", "sky"], "needs --num-beams"),
        (["--num-beams", 2, "--assistant-model", "x"], "cannot be combined"),
        (["--assistant-model", "x", "--bucket-size", 64], "cannot be combined"),
        (["--max-new-tokens", 256], "context holds 256"),
    ],
)
def test_options_that_cannot_work_are_refused_in_one_sentence(run, flags, said):
    refused = run(ROWS, *flags)
    assert (refused.status, said in refused.err.splitlines()[-1]) == (2, True), refused.err


def test_a_missing_extra_is_one_sentence_that_says_what_to_install(run, tmp_path, output, model_folder, monkeypatch):
    command = [
        sys.executable,
        "-m",
        "warmbatch",
        "run",
        write_batch(tmp_path / "b", ROWS),
        "-o",
        output,
        "--model",
        model_folder,
    ]
    (bridge := tmp_path / "bridge").mkdir()
    for part in (Path(__file__).parents[1] / "gaudi/standin").glob("habana_*"):
        (bridge / part.name).symlink_to(part)
    standin = {"PYTHONPATH": str(bridge)}
    done = subprocess.run(command, env=os.environ | standin, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1].endswith('pip install "warmbatch[gaudi]"')) == (2, True), (
        done.stderr
    )
    monkeypatch.setitem(sys.modules, "neural_compressor", None)
    assert run(ROWS, *FP8).err.endswith('pip install "warmbatch[fp8]"\n')


def test_the_real_model_in_fp8(tmp_path, output):
    batch, stats = Path(__file__).parents[2] / "examples/batch.jsonl", tmp_path / "stats.json"
    brief = "--dtype", "float32", "--calibration-data", batch, "--max-tokens", "10"
    done = run_forked("run", batch, "-o", output, "--stats", stats, "--quantize", "fp8", *brief, timeout=600)
    assert done.returncode == 0, done.stderr
    worker = json.loads(stats.read_text())["worker"]
    assert (worker["variant"].startswith("fp8"), worker["agreement"] >= 0.8) == (True, True)
    assert "Paris" in bodies(output)[0]["choices"][0]["message"]["content"]
