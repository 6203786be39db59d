"""Each 4-bit route gives the tokens of the model that was quantized."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from support import servers
from support.batches import bodies, chat, completion, write_batch
from support.models.adapters import ROWS, WIDE, save_four_bit
from support.models.decoders import tiny_model
from support.models.hub import serve_hub
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for

pytestmark = pytest.mark.slow

BATCH = [completion(prompt_of(length), max_tokens=limit, return_token_ids=True) for length, limit in ROWS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four-bit")
    expected = stock_tokens(save_four_bit(folder), ROWS)
    assert expected != stock_tokens(tiny_model(**WIDE), ROWS)
    return folder, expected


def run_apart(python, tmp_path, output, *flags, **variables):
    command = [python, "-m", "warmbatch", "run", write_batch(tmp_path / "batch.jsonl", BATCH), "-o", output, *flags]
    done = subprocess.run([*command, "--dtype", "float32"], env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return [body["choices"][0]["token_ids"] for body in bodies(output)]


@pytest.mark.parametrize("settings", [{}, {"static_shapes": True}, {"engine": "padded"}], ids=str)
@pytest.mark.parametrize(("model", "weights"), [("hub", None), ("gptq", None), ("original", "inc")])
def test_neural_compressor(saved, model, weights, settings):
    folder, expected = saved
    worker = worker_for(folder / model, inc_weights=weights and folder / weights, **settings)
    assert (tokens(worker, [request(*row) for row in ROWS]), worker.profile.variant[:5]) == (expected, "4-bit")


def test_neural_compressor_from_the_hub(saved, tmp_path, output):
    with serve_hub("team/small", {"main": saved[0] / "hub"}, "secret") as (address, _):
        variables = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_TOKEN": "secret",
            "no_proxy": "127.0.0.1",
        }
        assert run_apart(sys.executable, tmp_path, output, "--model", "team/small", **variables) == saved[1]


@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_transformers_with_gptqmodel(saved, tmp_path, output, engine):
    python = Path(sys.prefix, "gptq/bin/python")  # It pins another NumPy.
    servers.require(str(python))
    flags = "--model", saved[0] / "gptq", "--load-format", "gptq", "--engine", engine
    # Its kernel rounds the weights in its own way, which can tip a close choice later in an answer.
    assert [row[:4] for row in run_apart(python, tmp_path, output, *flags)] == [row[:4] for row in saved[1]]


@pytest.mark.parametrize(
    ("model", "flags", "said"),
    [
        ("hub", ["--quantize", "fp8"], "A 4-bit model and FP8 cannot"),
        ("hub", ["--tensor-parallel", 1, "--disk-offload"], "A 4-bit model and --disk-offload cannot"),
        ("hub", ["--inc-weights", "inc"], "A 4-bit model and --inc-weights cannot"),
        ("hub", ["--assistant-model", "original"], "A 4-bit model and --assistant-model cannot"),
        ("hub", ["--load-format", "gptq"], 'pip install "warmbatch[gptq]"'),
        ("original", ["--load-format", "inc"], "is for GPTQ checkpoints"),
        ("original", ["--inc-weights", "hub"], "has no qconfig.json"),
    ],
)
def test_what_cannot_work_is_refused(run, saved, monkeypatch, model, flags, said):
    monkeypatch.chdir(saved[0])
    refused = run([chat("Hi")], *flags, model=model)
    assert (refused.status, said in refused.err.splitlines()[-1]) == (2, True), refused.err


@pytest.mark.parametrize(
    "lost", ["model.norm.weight", *(f"model.layers.1.mlp.up_proj.{n}" for n in ("qweight", "qzeros", "scales"))]
)
def test_a_checkpoint_with_a_part_missing_is_refused(run, saved, tmp_path, lost):
    folder = shutil.copytree(saved[0] / "gptq", tmp_path / "model")
    weights = safetensors.torch.load_file(saved[0] / "gptq/model.safetensors")
    del weights[lost]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    refused = run([chat("Hi")], model=folder)
    assert (refused.status, f"no weights for {lost.rpartition('.')[0]}" in refused.err) == (2, True), refused.err


def test_a_format_that_neural_compressor_would_misread_is_refused(run, saved, tmp_path):
    path = shutil.copytree(saved[0] / "gptq", tmp_path / "model") / "config.json"
    config = json.loads(path.read_text())
    config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    path.write_text(json.dumps(config))
    assert "gptq_v2; use --load-format gptq" in run([chat("Hi")], model=path.parent).err
