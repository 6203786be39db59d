"""Each route on a real card, against transformers on the CPU. Whole commands, since a process keeps its card."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from support.batches import bodies, completion, read_lines, write_batch
from support.models.decoders import save_model, tiny_model
from support.models.encoders import TEXTS, save_plain_encoder
from support.workers import prompt_of, stock_tokens

pytestmark = [pytest.mark.device, pytest.mark.slow]

ROWS = [(1, 5), (7, 12), (30, 3), (63, 9), (65, 14), (140, 8)]
ENGINES = {
    "hpu": [
        "--engine padded",
        "--engine padded --hpu-mode compile",
        "--engine planned",
        "--engine planned --hpu-mode graphs",
    ],
    "cuda": [
        "--engine padded",
        "--engine planned",
        "--engine planned --no-use-triton",
        "--engine planned --static-shapes",
    ],
}
BOTH = ["padded", "planned"]


def warmbatch(*arguments):
    return subprocess.run([sys.executable, "-m", "warmbatch", *map(str, arguments)], capture_output=True, text=True)


def device_finding(*flags):
    return next(each for each in json.loads(warmbatch("doctor", "--json", *flags).stdout) if each["check"] == "device")


@pytest.fixture(scope="session")
def card():
    if (name := device_finding()["message"].partition(":")[0]) not in ENGINES:
        pytest.skip("no card")
    return name


@pytest.fixture
def agreeing(card, tmp_path, output, model_folder):
    """How many rows have the expected tokens. A card rounds differently, which can tip one close choice."""

    def call(*flags, expected=None, model=model_folder, dtype="float32", tokens=None):
        rows = [completion(prompt_of(length), max_tokens=limit, return_token_ids=True) for length, limit in ROWS]
        sizes = "--max-num-seqs", 4, "--max-num-batched-tokens", 256 if "padded" in flags else 16
        files = write_batch(tmp_path / "batch.jsonl", rows), "-o", output
        done = warmbatch("run", *files, "--model", model, "--device", card, "--dtype", dtype, *sizes, *flags)
        assert done.returncode == 0, done.stderr
        pairs = zip(bodies(output), expected or stock_tokens(tiny_model(), ROWS), strict=True)
        return sum(body["choices"][0]["token_ids"][:tokens] == theirs[:tokens] for body, theirs in pairs)

    return call


def need_cards(layout):
    if (found := device_finding(*layout.split()))["state"] != "ok":
        pytest.skip(found["message"])


def need(*packages):
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        pytest.skip(f"{missing[0]} is not installed")


@pytest.mark.parametrize("flags", sorted({flags for each in ENGINES.values() for flags in each}))
def test_engines(card, agreeing, flags):
    if flags not in ENGINES[card]:
        pytest.skip(f"not for {card}")
    assert agreeing(*flags.split()) >= 5


@pytest.mark.parametrize("engine", BOTH)
def test_fp8(card, agreeing, engine):
    if card != "hpu":
        pytest.skip("tests/cuda has CUDA's FP8, with sizes that its product takes")
    # Random weights leave close choices, so FP8 keeps fewer of them than of a real model's.
    assert agreeing("--engine", engine, "--quantize", "fp8", "--min-agreement", 0.3, dtype="bfloat16", tokens=1) >= 2


@pytest.mark.parametrize("engine", BOTH)
@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix", "adaption"])
def test_adapters(agreeing, tmp_path, kind, engine):
    need("peft")
    from support.models.adapters import save_adapter

    expected = save_adapter(tmp_path / "adapter", kind)
    assert agreeing("--engine", engine, "--adapter", tmp_path / "adapter", expected=expected) >= 5


@pytest.mark.parametrize("route", ["inc", "folder", "gptq"])
def test_four_bit(agreeing, tmp_path, route):
    need("peft", "neural_compressor", *["gptqmodel"] * (route == "gptq"))
    from support.models.adapters import save_four_bit

    expected = stock_tokens(save_four_bit(tmp_path), ROWS)
    flags = ("--inc-weights", tmp_path / "inc") if route == "folder" else ("--load-format", route)
    model = tmp_path / ("original" if route == "folder" else "gptq")
    assert agreeing(*flags, model=model, expected=expected, dtype="bfloat16", tokens=1) >= 4


@pytest.mark.parametrize("layout", ["--data-parallel 1", "--data-parallel 2", "--pipeline-parallel 2"])
def test_embeddings(card, tmp_path, output, layout):
    need_cards(layout)
    (table := tmp_path / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    asking = table, "-o", output, "--embed", "text", "--model", save_plain_encoder(tmp_path / "m"), "--dtype", "float32"
    vectors = []
    for device, flags in (card, layout.split()), ("cpu", []):
        done = warmbatch("run", *asking, "--device", device, "--store", tmp_path / device, *flags)
        assert done.returncode == 0, done.stderr
        vectors.append([row["embedding"] for row in read_lines(output)])
    assert np.allclose(*vectors, atol=0.02)


@pytest.mark.parametrize("engine", BOTH)
@pytest.mark.parametrize("strategy", ["deepspeed", "native"])
def test_tensor_parallel(agreeing, tmp_path, strategy, engine):
    need(*["deepspeed"] * (strategy == "deepspeed"))
    need_cards("--tensor-parallel 2")
    model = save_model(tmp_path / "model", intermediate_size=96)
    flags = "--engine", engine, "--tensor-parallel", 2, "--parallel-strategy", strategy
    assert agreeing(*flags, model=model, expected=stock_tokens(tiny_model(intermediate_size=96), ROWS)) >= 5
