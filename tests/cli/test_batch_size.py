"""What `doctor` and `plan` say about the rows that fit."""

import json
import shutil

import pytest

from support.batches import completion, write_batch
from support.workers import prompt_of, worker_for
from warmbatch_worker.options import as_flag

LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": False,
}


@pytest.fixture
def plan(warmbatch, tmp_path):
    def call(model, lengths, *flags):
        rows = [completion(prompt_of(prompt), max_tokens=answer) for prompt, answer in lengths]
        done = warmbatch("plan", write_batch(tmp_path / "batch.jsonl", rows), "--model", model, *flags)
        assert done.status == 0, done.err
        return json.loads(done.out) if "--json" in flags else done.out

    return call


@pytest.fixture
def resized(model_folder, tmp_path):
    """Return a function that gives the tiny model's configuration other sizes. Its weights are never read."""

    def save(**sizes):
        folder = shutil.copytree(model_folder, tmp_path / "resized")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | sizes))
        return folder

    return save


@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_plan_names_the_rows_that_a_worker_with_a_small_cache_holds(plan, model_folder, engine):
    cache = 2**20
    flags = ["--engine", engine, "--kv-cache-memory-bytes", cache, "--dtype", "float32", "--json"]
    batch = plan(model_folder, [(90, 10), (110, 30)], *flags)["batch"]
    assert (batch["prompt_tokens"], batch["answer_tokens"]) == (100, 20)
    worker = worker_for(model_folder, engine=engine, kv_cache_memory_bytes=cache, max_num_seqs=256)
    if engine == "planned":
        rows = worker.engine.scheduler.longest_sequence // 128  # 120 tokens take two blocks of 64.
    else:
        rows = max(shape.rows for shape in worker.engine.shapes if shape.prompt == 128)
    assert 1 < batch["rows"] == rows < 256


@pytest.mark.parametrize("option", ["speculate", "kv_cache_dtype"])
def test_plan_counts_a_draft_model_s_cache_and_a_narrow_one(plan, model_folder, option):
    value = {"speculate": str(model_folder), "kv_cache_dtype": "fp8"}[option]
    flags = [as_flag(option), value, "--kv-cache-memory-bytes", 2**20, "--dtype", "float32", "--json"]
    worker = worker_for(model_folder, kv_cache_memory_bytes=2**20, max_num_seqs=256, **{option: value})
    rows = worker.engine.scheduler.longest_sequence // 64
    assert 1 < plan(model_folder, [(40, 20)], *flags)["batch"]["rows"] == rows < 256


@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_plan_sizes_a_batch_for_a_gaudi_that_is_not_here(plan, resized, engine):
    model = resized(**LLAMA_8B)
    flags = ["--device", "hpu", "--engine", engine]
    assert "about 256 rows of 1,024 + 256 tokens" in plan(model, [(1024, 256)], *flags)
    longest = plan(model, [(3840, 256)], *flags, "--json")["batch"]
    # A token takes 128 KiB, and about 68 GiB are left in 90% of the card.
    assert (longest["device"], 100 < longest["rows"] <= 136) == ("Gaudi 2", True)


def test_plan_notes_a_model_that_does_not_fit_and_still_counts(plan, resized):
    found = plan(resized(**LLAMA_8B | {"num_hidden_layers": 320}), [(10, 10)], "--device", "hpu", "--json")
    assert (found["batch"], found["tokens"]["prompt"]) == (None, 10)
    assert any("would not start" in note and "--quantize fp8" in note for note in found["notes"]), found["notes"]


def test_plan_does_not_guess_a_cuda_card(plan, model_folder):
    assert plan(model_folder, [(10, 10)], "--device", "cuda", "--json")["batch"] is None


def test_doctor_names_the_rows_of_a_usual_length_and_of_the_longest(warmbatch, resized):
    model = resized(max_position_embeddings=4096, head_dim=64)  # A whole number of vectors on every CPU.
    config = json.loads((model / "config.json").read_text())
    token_bytes = 2 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * 4
    flags = ["--dtype", "float32", "--kv-cache-memory-bytes", token_bytes * (5 * 4096 + 64)]
    said = warmbatch("doctor", "--model", model, *flags).out
    assert "A batch holds about 16 rows of 1,024 + 256 tokens, or 5 rows of 3,840 + 256 tokens." in said
