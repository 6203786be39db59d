"""Finding, checking and loading a model."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.batches import answers, bodies, chat, completion, write_batch
from support.models.decoders import save_model, sentencepiece_tokenizer, tiny_model
from support.models.hub import serve_hub

HUGE = {"hidden_size": 65536, "intermediate_size": 262144, "num_hidden_layers": 60}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model")


@pytest.mark.parametrize("variant", ["gpt2", "gpt_neox", "gemma", "gemma3", "phi3", "qwen3", "mistral"])
def test_a_saved_model_gives_transformers_tokens(run, output, tmp_path, variant):
    folder = save_model(tmp_path / "model", sentencepiece_tokenizer(), variant=variant)
    prompt, rows = [5, 6, 7], [completion([5, 6, 7], return_token_ids=True)]
    assert run(rows, model=folder).status == 0
    expected = tiny_model(variant).generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, 3:]
    assert bodies(output)[0]["choices"][0]["token_ids"] == expected.tolist()
    assert run(rows, "--dtype", "bfloat16", model=folder).stats["worker"]["dtype"] == "bfloat16"


def test_longrope_uses_its_long_frequencies_only_when_the_operator_asks_for_long_rows(run, output, tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
    options = {"variant": "phi3", "rope_scaling": rope, "original_max_position_embeddings": 64}
    folder, model = save_model(tmp_path / "model", **options), tiny_model(**options)
    short, long = list(range(5, 40)), list(range(5, 140))
    rows = [completion(prompt, max_tokens=1, logprobs=0) for prompt in (short, long)]
    for flags, at, prompt in (([], 0, short), (["--max-model-len", 256], 1, long)):
        assert run(rows, *flags, model=folder).stats["rows"]["failed"] == 1 - at
        best = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
        assert bodies(output)[at]["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx([best], abs=1e-3)


def test_auto_takes_bfloat16_only_where_the_processor_has_it(run):
    from llvmlite.binding import get_host_cpu_features

    worker = run([chat()], "--dtype", "auto", "--device", "cpu").stats["worker"]
    assert worker["dtype"] == ("bfloat16" if get_host_cpu_features().get("avx512bf16") else "float32")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "BertModel (bert) is not supported"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized checkpoint (bitsandbytes)"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "(gptq, 8 bits)"),
        (HUGE, "GiB of memory in float32"),
        ({"num_hidden_layers": 3}, "no weights for model.layers.2"),
        ({"intermediate_size": 7}, "Cannot load the weights"),
    ],
)
def test_a_model_that_cannot_run_is_refused(run, folder, changes, complaint):
    edit_json(folder / "config.json", **changes)
    outcome = run([chat()], model=folder)
    assert outcome.status == 2
    assert complaint in outcome.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [("config.json", "no config.json"), ("*.safetensors", "no weights"), ("tok*", "tokenizer")],
)
def test_an_incomplete_folder_is_refused(run, folder, pattern, complaint):
    for path in folder.glob(pattern):
        path.unlink()
    outcome = run([chat()], model=folder)
    assert outcome.status == 2
    assert complaint in outcome.err


@pytest.mark.parametrize(
    "flags",
    [
        ["--revision", "v2"],
        ["--max-model-len", 257],
        ["--threads", 10**6],
        ["--kv-cache-memory-bytes", 10**15],
        ["--kv-cache-memory-bytes", 9],
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(run, flags):
    outcome = run([chat()], *flags)
    assert outcome.status == 2
    assert flags[0] in outcome.err.splitlines()[-1]


def test_weights_with_nan_end_the_job_without_an_answer(run, folder, output):
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * torch.nan
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    outcome = run([chat()], model=folder)
    assert (outcome.status, output.exists()) == (1, False)
    assert "NaN" in outcome.err


@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_a_row_that_gives_nans_fails_alone_and_spoils_no_other(run, folder, output, engine):
    rows = [completion([5, 6 + at, 7], max_tokens=2, allowed_token_ids=[8, 9, 10]) for at in range(4)]
    run(rows, "--engine", engine, model=folder)
    clean = [body["choices"] for body in bodies(output)]
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"].index_fill(
        0, torch.tensor(77), torch.nan
    )
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    outcome = run([*rows, completion([5, 77, 7])], "--engine", engine, model=folder)
    assert (outcome.status, [body.get("choices") for body in bodies(output)]) == (3, [*clean, None]), outcome.err


def test_a_models_own_code_runs_only_by_the_operators_flag(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(marker)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast):\n    pass\n"
    )
    edit_json(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": [None, "own.Own"]})
    assert run([chat(), chat(trust_remote_code=True)], model=folder).status in (2, 3)
    assert not marker.exists()
    trusting = run([chat()], "--trust-remote-code", model=folder)
    assert (trusting.status, trusting.err.count("runs with your permissions")) == (0, 1)
    assert marker.exists()


@pytest.mark.slow
def test_the_hub(tmp_path, output):
    folders = {name: save_model(tmp_path / name, seed=seed) for seed, name in enumerate(["main", "v2", "huge"])}
    edit_json(folders["huge"] / "config.json", **HUGE)
    batch = write_batch(tmp_path / "batch.jsonl", [chat(model="team/tiny")])

    def run(*flags, **variables):
        own = {
            "HF_ENDPOINT": address,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_XET": "1",
            "NO_PROXY": "127.0.0.1",
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        command = [sys.executable, "-m", "warmbatch", "run", batch, "-o", output, *flags]
        done = subprocess.run(command, env=inherited | own | variables, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stderr

    with serve_hub("team/tiny", folders, token="secret-token") as (address, requested):
        for flags, complaint in [
            ([], "set HF_TOKEN or --token"),
            (["--model", "team/none", "--token", "secret-token"], "no folder or hub model has that name"),
            (["--model", "./no/such/folder"], "neither a folder nor a Hub id"),
            (["--revision", "v3", "--token", "secret-token"], "no revision 'v3'"),
            (["--revision", "huge", "--token", "secret-token"], "GiB of memory"),
        ]:
            status, errors = run(*flags)
            assert (status, complaint in errors) == (2, True), errors
        assert not [path for path in requested if "safetensors" in path]

        assert run("--token", "secret-token")[0] == 0
        first = answers(output)
        assert run("--revision", "v2", HF_TOKEN="secret-token")[0] == 0
        assert answers(output) != first

    status, errors = run("--seed", "1", HF_HUB_OFFLINE="1")
    assert (status, answers(output)) == (0, first), errors
    assert not [path for path in (tmp_path / ".warmbatch").rglob("*.json*") if "secret-token" in path.read_text()]
