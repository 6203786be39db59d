"""Two real ranks on gloo give the answers of one. tests/fleet/test_ranks.py kills one."""

import json
import os

import pytest
import torch

from support.batches import answers, chat, completion, read_lines, write_batch
from support.fork_server import ForkedProcess, run_forked
from support.images import CAT, DOG, asking, data_address
from support.models.adapters import save_adapter
from support.models.decoders import PADDED_VARIANTS, VARIANTS, byte_level_tokenizer, save_model, tiny_model
from support.models.vision import save_vision_model
from support.two_ranks import PROMPT
from support.workers import ROWS, prompt_of
from warmbatch_worker.architectures.table import model_types

pytestmark = pytest.mark.slow

GREEDY = [completion(prompt_of(length), max_tokens=limit) for length, limit in ROWS]
VARIED = [
    *GREEDY,
    chat("Hi", temperature=1.0, n=3, max_tokens=9),
    chat("Ho", presence_penalty=1.0, stop="e", max_tokens=30),
]
SIZES = {"num_key_value_heads": 2, "hidden_size": 128, "intermediate_size": 192}
OPTIONS = {"falcon": {"multi_query": False}, "gemma3": {"tie_word_embeddings": True}}


@pytest.fixture
def split(tmp_path, model_folder):
    """`run` on two ranks, in a process of its own, since a process joins one group for good."""

    def call(rows, *flags, model=model_folder):
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        files = (
            write_batch(tmp_path / "two.jsonl", rows),
            "-o",
            tmp_path / "two-out.jsonl",
            "--stats",
            tmp_path / "two.json",
        )
        settings = "--model", model, "--dtype", "float32", "--store", tmp_path / "two", "--scratch-dir", scratch
        done = run_forked("run", *files, *settings, "--tensor-parallel", 2, *flags)
        assert (done.stdout, "Traceback" in done.stderr, list(scratch.iterdir())) == ("", False, []), done.stderr
        if done.returncode == 0:
            done.answers, done.stats = answers(files[2]), json.loads(files[4].read_text())
        return done

    return call


def test_every_listed_type_gives_its_logits_from_about_half_its_weights(tmp_path):
    kinds = {name: kind for name, (kind, _) in (VARIANTS | PADDED_VARIANTS).items()}
    routes = {
        "deepspeed": model_types(lambda each: each.deepspeed),
        "native": model_types(lambda each: each.native_tensor_parallel),
    }
    cases = [(route, name) for route, types in routes.items() for name in kinds if kinds[name] in types]
    assert {(route, kinds[name]) for route, name in cases} == {
        (r, kind) for r, types in routes.items() for kind in types
    }
    models = {
        name: tiny_model(name, **OPTIONS.get(name, {}) | (SIZES if name in VARIANTS else {"hidden_size": 128}))
        for _, name in cases
    }
    for name, model in models.items():
        saved = model.base_model if name == "bloom" else model
        saved.save_pretrained(tmp_path / name, max_shard_size="200KB" if "qwen" in name else "1GB")
    log = tmp_path / "ranks.log"

    def start_rank(rank):
        return ForkedProcess("support.two_ranks", [rank, tmp_path, *map(":".join, cases)], stdout=log, stderr=log)

    with start_rank(0) as first, start_rank(1) as second:
        assert (first.wait(300), second.wait(300)) == (0, 0), log.read_text()
    found = json.loads((tmp_path / "found.json").read_text())
    for route, name in cases:
        model, (logits, parameters, _) = models[name], found[f"{route}:{name}"]
        assert logits == pytest.approx(model(torch.tensor(PROMPT)).logits[0, -1].tolist(), abs=2e-3), (route, name)
        assert parameters < 0.8 * sum(weight.numel() for weight in model.parameters()), (route, name)
    on_meta = {name for route, name in cases if route == "deepspeed" and not found[f"{route}:{name}"][2]}
    assert {kinds[name] for name in on_meta} == {"bloom", "falcon", "llama", "mistral", "qwen2", "qwen3"}


def test_a_deepspeed_that_does_not_know_a_module_is_not_left_to_read_the_checkpoint(monkeypatch):
    from deepspeed.module_inject.auto_tp import Loading

    from warmbatch_worker.loading.parallel.deepspeed_shards import fills_every_module

    qwen3, llama, knows = tiny_model("qwen3"), tiny_model("llama"), Loading.is_load_module
    assert fills_every_module(qwen3)
    monkeypatch.setattr(Loading, "is_load_module", lambda each: knows(each) and type(each).__name__ != "Qwen3RMSNorm")
    assert (fills_every_module(qwen3), fills_every_module(llama)) == (False, True)


def test_deepspeed_with_the_padded_engine_and_a_merged_adapter(split, run, output, tmp_path):
    save_adapter(tmp_path / "adapter", "lora")
    flags = "--engine", "padded", "--adapter", tmp_path / "adapter"
    done = split(VARIED, *flags)
    assert (run(VARIED, *flags).status, done.returncode) == (0, 0), done.stderr
    assert (done.answers, done.stats["worker"]["device"].endswith("2 ranks (deepspeed)")) == (answers(output), True)


def test_native_with_beams_and_learned_embeddings(split, run, output, tmp_path):
    save_adapter(tmp_path / "adapter", "prompt")
    flags = "--num-beams", 3, "--adapter", tmp_path / "adapter"
    done = split(GREEDY[:4], *flags, "--parallel-strategy", "native")
    assert (run(GREEDY[:4], *flags).status, done.returncode) == (0, 0), done.stderr
    assert done.answers == answers(output)


def test_fp8_is_calibrated_for_the_number_of_ranks_here_in_static_shapes(split, run, tmp_path):
    flags = (
        "--quantize",
        "fp8",
        "--min-agreement",
        0.3,
        "--static-shapes",
        "--max-num-seqs",
        8,
        "--max-num-batched-tokens",
        64,
    )
    one = run(GREEDY, *flags, "--store", tmp_path / "two")
    two, again = (split(GREEDY, *flags, "--parallel-strategy", "native", "--seed", seed) for seed in (0, 1))
    assert ["Calibrating" in said for said in (one.err, two.stderr, again.stderr)] == [True, True, False]
    assert (one.stats["worker"]["variant"] != two.stats["worker"]["variant"], two.answers) == (True, again.answers)
    assert abs(one.stats["worker"]["agreement"] - two.stats["worker"]["agreement"]) < 0.15


def test_a_missing_weight_is_refused_and_not_left_uninitialised(split, tmp_path):
    model, folder = tiny_model(), tmp_path / "model"
    model.save_pretrained(folder, state_dict={k: v for k, v in model.state_dict().items() if "embed" not in k})
    byte_level_tokenizer().save_pretrained(folder)
    done = split(GREEDY, model=folder)
    assert (done.returncode, done.stderr.count("no weights for model.embed_tokens.weight")) == (2, 1), done.stderr


@pytest.mark.parametrize(
    ("variant", "flags", "said"),
    [
        ("qwen3", [], "cannot share out the model's 1 heads"),
        ("qwen3-moe", ["--enable-expert-parallel"], "cannot share out the model's 5 experts"),
        ("llama4", ["--enable-expert-parallel"], "experts of llama4_text models; add --static-shapes"),
        ("gpt2", [], "not gpt2"),
        ("bloom", ["--parallel-strategy", "native"], "not bloom; use deepspeed"),
        ("llama", ["--quantize", "fp8"], "use --parallel-strategy native"),
        ("llama", ["--disk-offload"], "--disk-offload and --tensor-parallel cannot"),
        ("llama", ["--adapter", "prefix"], "this kind of adapter"),
        ("llama", ["--tensor-parallel", 1, "--parallel-strategy", "native"], "needs --tensor-parallel of 2"),
    ],
)
def test_what_cannot_be_split_is_refused_before_a_rank_starts(run, tmp_path, monkeypatch, variant, flags, said):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(tmp_path)
    save_adapter("prefix", "prefix")
    refused = run(GREEDY, "--tensor-parallel", 2, *flags, model=save_model(tmp_path / "model", variant=variant))
    assert (refused.status, said in refused.err.splitlines()[-1]) == (2, True), refused.err


@pytest.mark.parametrize(
    ("variant", "flags"),
    [("mixtral", []), ("qwen2-moe", []), ("qwen2-moe", ["--static-shapes", "--max-num-batched-tokens", 16])],
)
def test_experts_on_two_ranks_give_the_tokens_of_one(variant, flags, split, run, output, tmp_path):
    model = save_model(tmp_path / "model", variant=variant)
    two = split(VARIED, "--enable-expert-parallel", "--speculate", "ngram", *flags, model=model)
    assert (two.returncode, run(VARIED, model=model).status) == (0, 0), two.stderr
    assert two.answers == answers(output)


def test_the_first_rank_hands_the_features_of_images_to_the_other(split, run, output, tmp_path):
    save_vision_model(model := tmp_path / "model", "qwen3_vl", num_attention_heads=4, num_key_value_heads=2)
    rows = [asking(data_address(image)) for image in (CAT, DOG)]
    two = split(rows, "--parallel-strategy", "native", model=model)
    assert (two.returncode, run(rows, model=model).status) == (0, 0), two.stderr
    assert two.answers == answers(output)


def test_two_ranks_take_new_weights(ask, tmp_path, model_folder):
    (table := tmp_path / "table.csv").write_text("text\nThe sky is\nOne two\n")
    flags = "--prompt", "{{ text }}", "--max-tokens", 8, "--checkpoint", save_model(tmp_path / "later", seed=1)
    own = "-o", tmp_path / "two.jsonl", "--store", tmp_path / "two", "--model", model_folder, "--dtype", "float32"
    done = run_forked("run", table, *flags, *own, "--tensor-parallel", 2)
    assert done.returncode == 0, done.stderr
    assert read_lines(tmp_path / "two.jsonl") == ask(table, *flags).rows
