"""A warm worker takes new weights, and `run` sweeps checkpoints with that."""

import shutil

import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch

from support.batches import completion, write_batch
from support.models.adapters import peft_tokens, save_loras
from support.models.decoders import byte_level_tokenizer, save_model, tiny_model
from support.workers import request, stock_tokens, tokens, worker_for
from warmbatch.models import resolve
from warmbatch.models.worker_options import WorkerOptions
from warmbatch_worker.errors import Refused

ROWS = [(7, 12), (140, 8)]
ASKED = [request(*row) for row in ROWS]


def take(worker, folder, *adapters):
    worker.swap_weights(WorkerOptions(adapter=list(adapters)).find_models(str(folder)))


def spoilt(source, folder, change):
    weights = safetensors.torch.load_file(shutil.copytree(source, folder) / "model.safetensors")
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("later"), seed=1)


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "table.csv").write_text("text,next\nThe sky is, blue\nOne two, three four\nEmpty,\n")
    return path


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {}),
        ("gemma2", {}),
        ("mixtral", {}),
        ("llama", {"static_shapes": True}),
        ("mixtral", {"static_shapes": True, "max_num_batched_tokens": 16}),
        ("llama", {"engine": "padded"}),
        ("llama", {"speculate": "ngram"}),
    ],
)
def test_the_same_prompts_get_the_new_weights_answers(variant, settings, tmp_path):
    folders = [save_model(tmp_path / str(seed), variant=variant, seed=seed) for seed in range(2)]
    worker, versions = worker_for(folders[0], **settings), set()
    for seed in (0, 1, 0):
        take(worker, folders[seed])
        assert tokens(worker, ASKED) == stock_tokens(tiny_model(variant, seed=seed), ROWS)
        versions.add(worker.profile.version)
    assert len(versions) == 2


def test_adapters_come_and_go_and_those_of_rows_stay(model_folder, later, tmp_path):
    loras, worker = save_loras(tmp_path), worker_for(model_folder)
    for adapter in (loras["all"], loras["some"], None):
        take(worker, model_folder, *[str(adapter)] * bool(adapter))
        assert tokens(worker, ASKED) == peft_tokens(adapter, ROWS)
    worker = worker_for(later, adapter=loras)
    take(worker, model_folder, *(f"{name}={folder}" for name, folder in loras.items()))
    assert tokens(worker, [request(*row, adapter="tall") for row in ROWS]) == peft_tokens(loras["tall"], ROWS)


def test_a_failed_load_leaves_the_old_weights_serving(model_folder, later, tmp_path):
    (cut := shutil.copytree(later, tmp_path / "cut") / "model.safetensors").write_bytes(cut.read_bytes()[:9000])
    name = "model.layers.1.mlp.up_proj.weight"
    folders = [
        cut.parent,
        spoilt(later, tmp_path / "lacking", lambda weights: weights.pop(name)),
        spoilt(later, tmp_path / "shape", lambda weights: weights.update({name: weights[name][:5]})),
        spoilt(later, tmp_path / "nan", lambda weights: weights[name].fill_(torch.nan)),
        save_model(tmp_path / "wider", hidden_size=96),
        save_model(tmp_path / "other", variant="mistral"),
    ]
    worker = worker_for(model_folder)
    before = tokens(worker, ASKED), worker.profile
    for folder in folders:
        with pytest.raises(Refused, match=folder.name):
            take(worker, folder)
        assert (tokens(worker, ASKED), worker.profile) == before


def test_a_sweep_is_one_table_from_one_start(ask, table, model_folder, later, tmp_path, monkeypatch):
    question = "--prompt", "{{ text }}", "--max-tokens", 5
    alone = [ask(table, *question, "--store", tmp_path / "alone", model=each).rows for each in (model_folder, later)]
    assert alone[0] != alone[1]
    starts, start = [], resolve.start_worker
    monkeypatch.setattr(resolve, "start_worker", lambda *given: starts.append(given) or start(*given))

    job_records = ask(table, *question, "--checkpoint", later)
    assert (job_records.status, len(starts)) == (0, 1)
    assert [row.pop("model") for row in job_records.rows] == [str(model_folder)] * 3 + [str(later)] * 3
    versions = [each["model"]["version"] for each in job_records.stats["checkpoints"]]
    assert [row.pop("weights") for row in job_records.rows] == [version for version in versions for _ in range(3)]
    assert job_records.rows == alone[0] + alone[1]

    third = save_model(tmp_path / "third", seed=2)
    longer = ask(table, *question, "--checkpoint", later, "--checkpoint", third, to="out.parquet")
    assert [each["rows"]["reused"] for each in longer.stats["checkpoints"]] == [3, 3, 0]
    assert pq.read_table(tmp_path / "out.parquet")["model"].to_pylist()[5:7] == [str(later), str(third)]


def test_a_sweep_that_cannot_finish_is_refused_before_any_row(ask, table, later, model_folder, tmp_path):
    question, wider = ("--prompt", "{{ text }}", "--checkpoint", later), save_model(tmp_path / "wider", hidden_size=96)
    cases = {
        "differs from": ["--checkpoint", wider],
        "named twice": ["--checkpoint", later],
        "--token-budget": ["--token-budget", 5],
        "cannot take new weights with FP8": ["--quantize", "fp8"],
    }
    for cause, flags in cases.items():
        outcome = ask(table, *question, *flags)
        assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert "one table" in ask(write_batch(tmp_path / "batch.jsonl", [completion()]), "--checkpoint", later).err
    assert not list(tmp_path.glob(".warmbatch/jobs/*/chunks"))


@pytest.mark.parametrize("prompt", [["--prompt", "{{ text }}", "--raw"], ["--prompt", "{{ text }}"], []], ids=len)
def test_a_score_is_transformers_log_likelihood(prompt, ask, table, later):
    outcome, tokenizer = ask(table, *prompt, "--score", "next", "--checkpoint", later), byte_level_tokenizer()
    assert outcome.status == 3
    assert " scored tokens/s" in outcome.err and "generated" not in outcome.err
    for seed, row in zip((0, 0, 0, 1, 1, 1), outcome.rows, strict=True):
        if not row["next"]:
            assert (row["log_likelihood"], "no text to score" in row["error"]) == (None, True)
            continue
        chat = [{"role": "user", "content": row["text"]}]
        before = row["text"] if "--raw" in prompt else ""
        if len(prompt) == 2:
            before = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids, own = (tokenizer.encode(before + tail, add_special_tokens=len(prompt) != 2) for tail in (row["next"], ""))
        given = len(own)
        scores = tiny_model(seed=seed)(torch.tensor([ids])).logits[0, given - 1 : -1].log_softmax(-1)
        assert row["log_likelihood"] == pytest.approx(scores[range(len(scores)), ids[given:]].sum().item(), abs=1e-3)
        assert (row["completion_tokens"], row["is_greedy"]) == (len(scores), scores.argmax(-1).tolist() == ids[given:])


def test_options_that_a_score_has_no_use_for_are_refused(ask, table):
    for flags in (["--temperature", 1], ["--max-tokens", 4], ["--system", "x"], ["--embed", "text"]):
        assert "does not apply to" in ask(table, "--score", "next", *flags).err
    assert "does not support" in ask(table, "--score", "next", "--engine", "padded").err
