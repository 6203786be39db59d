"""The same requests through every generating engine, each held to what it declares in `abilities`."""

import importlib.util
import json
import re
import subprocess
import sys

import jsonschema
import pytest
import torch

from support.batches import answers, chat, completion, read_lines, write_batch
from support.fork_server import run_forked
from support.models.decoders import byte_level_tokenizer, save_model, tiny_model
from support.workers import prompt_of, stock_tokens
from warmbatch_worker.config.capabilities import DEVICES, FEATURES, GENERATING_ENGINES, Feature

pytestmark = pytest.mark.main_environment_only

VARIANT = "llama-heads"
GREEDY = [(1, 5), (7, 12), (63, 9), (65, 14), (140, 8)]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
LETTER = byte_level_tokenizer().convert_tokens_to_ids("C")
IDS = {"return_token_ids": True}
LONG = {"max_tokens": 12, "ignore_eos": True, **IDS}
ROWS = {
    **{f"greedy {n}": completion(prompt_of(n), max_tokens=limit, **IDS) for n, limit in GREEDY},
    "plain": completion(prompt_of(9), **LONG),
    "seeded": completion(prompt_of(9), temperature=1.5, seed=1, n=3, **LONG),
    "seeded again": completion(prompt_of(9), temperature=1.5, seed=1, n=3, **LONG),
    "top 1": completion(prompt_of(9), temperature=1.5, top_k=1, **LONG),
    "biased": completion(prompt_of(9), logit_bias={"77": 100}, **LONG),
    "penalised": completion(prompt_of(9), repetition_penalty=2.0, max_tokens=12, **IDS),
    "stopped": completion(prompt_of(9), logit_bias={"77": 100}, stop_token_ids=[77], **IDS),
    "at least": completion(prompt_of(9), logit_bias={"1": 100}, min_tokens=4, max_tokens=12, **IDS),
    "logprobs": completion(prompt_of(9), logprobs=2, **LONG),
    "prompt scores": completion(prompt_of(9), prompt_logprobs=0),
    "json": chat(
        max_tokens=60, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    ),
    "choice": chat(max_tokens=30, temperature=1.0, structured_outputs={"choice": ["red", "green"]}),
    "stop string": chat(max_tokens=30, stop="CC", logit_bias={str(LETTER): 100}, **IDS),
    "regex": chat(max_tokens=30, temperature=1.0, structured_outputs={"regex": "[0-9]{3}/x"}),
    "too long": completion(prompt_of(9), max_tokens=10**6),
}
ENGINES = {
    "planned": ["--engine", "planned"],
    "planned static": ["--engine", "planned", "--static-shapes"],
    "padded": ["--engine", "padded"],
    "vllm": ["--engine", "vllm", "--kv-cache-memory-bytes", 2**26, "--vllm-args", "--enforce-eager --block-size 32"],
}
needs_vllm = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="vLLM is not installed; see docs/reference/models/vllm.md"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), variant=VARIANT)


def run_apart(folder, rows, model, *flags):
    """In a process of its own, since vLLM takes one over."""
    files = write_batch(folder / "in.jsonl", rows), "-o", folder / "out.jsonl", "--stats", folder / "stats.json"
    arguments = ["run", *files, "--model", model, "--dtype", "float32", *flags, "--max-num-seqs", 8]
    if "vllm" in flags:  # Its settings must be made before any import.
        command = [sys.executable, "-m", "warmbatch", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    else:
        done = run_forked(*arguments)
    assert (done.stdout, "Traceback" in done.stderr) == ("", False), done.stderr[-4000:]
    return done


@pytest.fixture(scope="module", params=[pytest.param(name, marks=[needs_vllm] * (name == "vllm")) for name in ENGINES])
def answered(request, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    done = run_apart(folder, ROWS.values(), model, *ENGINES[request.param], "--shard-rows", 7)
    assert done.returncode == 3, done.stderr[-4000:]
    lines, stats = read_lines(folder / "out.jsonl"), json.loads((folder / "stats.json").read_text())
    assert [line["custom_id"] for line in lines] == [f"row-{at}" for at in range(len(ROWS))]
    assert (stats["worker"]["engine"], stats["rows"]["total"]) == (request.param.split()[0], len(ROWS))
    return {name: line["response"]["body"] for name, line in zip(ROWS, lines, strict=True)} | {"stats": stats}


def ids(body):
    return [choice["token_ids"] for choice in body["choices"]]


def test_greedy_tokens_are_transformers_own(answered):
    assert [ids(answered[f"greedy {n}"])[0] for n, _ in GREEDY] == stock_tokens(tiny_model(VARIANT), GREEDY)
    assert ids(answered["penalised"]) == stock_tokens(tiny_model(VARIANT), [(9, 12)], repetition_penalty=2.0)


def test_sampling_follows_its_seed_and_its_rules(answered):
    assert ids(answered["seeded"]) == ids(answered["seeded again"])
    assert len({tuple(each) for each in ids(answered["seeded"]) + ids(answered["plain"])}) == 4
    assert ids(answered["top 1"]) == ids(answered["plain"])
    assert ids(answered["biased"]) == [[77] * 12]


def test_answers_end_where_they_should(answered):
    endings = {name: answered[name]["choices"][0] for name in ("plain", "stopped", "at least", "stop string")}
    assert [choice["finish_reason"] for choice in endings.values()] == ["length", "stop", "stop", "stop"]
    assert (endings["stopped"]["token_ids"], endings["at least"]["token_ids"][4:]) == ([77], [1])
    assert (endings["stop string"]["message"]["content"], endings["stop string"]["token_ids"]) == ("", [LETTER] * 2)
    assert answered["too long"]["error"]["code"] == "context_length_exceeded"


def test_log_probabilities_are_the_models(answered):
    text = prompt_of(9) + ids(answered["logprobs"])[0]
    expected = tiny_model(VARIANT)(torch.tensor([text])).logits[0, :-1].log_softmax(-1)[range(20), text[1:]].tolist()
    assert answered["logprobs"]["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected[8:], abs=2e-3)
    if not FEATURES[Feature.PROMPT_SCORES].devices(answered["stats"]["worker"]["engine"]):
        assert answered["prompt scores"]["error"]["code"] == "unsupported_value"
        return
    scores = answered["prompt scores"]["choices"][0]["prompt_logprobs"][1:]
    found = [score[str(token)]["logprob"] for score, token in zip(scores, text[1:9], strict=True)]
    assert found == pytest.approx(expected[:8], abs=2e-3)


def test_constraints_hold(answered):
    jsonschema.validate(json.loads(answered["json"]["choices"][0]["message"]["content"]), SCHEMA)
    assert answered["choice"]["choices"][0]["message"]["content"] in ("red", "green")
    assert re.fullmatch("[0-9]{3}/x", answered["regex"]["choices"][0]["message"]["content"])


def test_statistics_add_up(answered):
    usages = [answered[name]["usage"] for name in ROWS if "usage" in answered[name]]
    counted = answered["stats"]["tokens"]
    assert counted["completion"] == sum(usage["completion_tokens"] for usage in usages)
    assert counted["prompt"] == sum(usage["prompt_tokens"] for usage in usages)


@needs_vllm
def test_vllm_takes_its_own_arguments_and_refuses_wrong_ones(model, tmp_path):
    rows = [completion(prompt_of(n), max_tokens=limit, **IDS) for n, limit in GREEDY]
    flags = "--engine", "vllm", "--kv-cache-memory-bytes", 2**26
    for words, cause in {"--no-such-flag": "--no-such-flag", "--dtype half": "its own flags"}.items():
        done = run_apart(tmp_path, rows, model, *flags, "--vllm-args", words)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    turned = "--enforce-eager --hf-overrides '{\"rms_norm_eps\": 0.5}'"
    done = run_apart(tmp_path, rows, model, *flags, "--speculate", "ngram", "--vllm-args", turned)
    assert done.returncode == 0, done.stderr
    found = [choices[0]["token_ids"] for _, choices, _, _ in answers(tmp_path / "out.jsonl")]
    assert (
        found
        == stock_tokens(tiny_model(VARIANT, rms_norm_eps=0.5), GREEDY)
        != stock_tokens(tiny_model(VARIANT), GREEDY)
    )


def test_the_manuals_table_is_what_the_engines_declare(request):
    manual = (request.config.rootpath / "docs/reference/models/engines.md").read_text()
    table = re.search(r"\| Feature \|.*?\n\n", manual, re.DOTALL)[0]
    heading, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()]
    words = {"all": DEVICES, "-": ()}
    shown = {
        (engine.strip("`"), feature.replace("`", "")): words.get(cell, tuple(cell.split(", ")))
        for feature, *cells in rows
        for engine, cell in zip(heading[1:], cells, strict=True)
    }
    assert shown == {
        (engine, feature.replace("`", "")): FEATURES[feature].devices(engine)
        for engine in GENERATING_ENGINES
        for feature in Feature
    }
