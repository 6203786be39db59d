"""`--n`, `--probabilities` and `--output-column`."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models.decoders import TEMPLATE, byte_level_tokenizer, save_model

ASKING = ("--prompt", "A long start that all the choices share: {{ text }}", "--max-tokens", 12)


@pytest.fixture
def table(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": "b"}\n')
    return path


def choosing(*choices):
    return [*ASKING, "--probabilities", *(flag for choice in choices for flag in ("--choice", choice))]


def probability_of(folder, text, choice):
    """Return transformers' probability that the answer begins with the choice."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": ASKING[1].replace("{{ text }}", text)}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    own, whole = (tokenizer.encode(each, add_special_tokens=False) for each in (prompt, prompt + choice))
    assert whole[: len(own)] == own
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([whole])).logits[0]
    scores = logits.double().log_softmax(-1)
    return sum(scores[position - 1, whole[position]] for position in range(len(own), len(whole))).exp().item()


def test_each_row_gets_n_rows_even_if_it_fails(ask, table):
    done = ask(table, *ASKING, "--n", 3, "--temperature", 1, "--output-column", "Reply")
    assert [(row["text"], row["sample"]) for row in done.rows] == [(t, n) for t in ("a", None, "b") for n in range(3)]
    assert [row["error"] is None for row in done.rows] == [True] * 3 + [False] * 3 + [True] * 3
    assert (len({row["Reply"] for row in done.rows}), "output" in done.rows[0]) == (7, False)
    assert sum(row["completion_tokens"] or 0 for row in done.rows) == done.stats["tokens"]["completion"]


def test_probabilities_are_those_of_whole_choices_and_change_no_answer(ask, table, model_folder):
    choices = ["1", "10", "107", "1x", "zq"]
    done = ask(table, *choosing(*choices))
    first, failed, last = done.rows
    for row in (first, last):
        begins = {choice: probability_of(model_folder, row["text"], choice) for choice in choices}
        own = begins | {"1": begins["1"] - begins["10"] - begins["1x"], "10": begins["10"] - begins["107"]}
        assert row["probabilities"] == pytest.approx({c: p / sum(own.values()) for c, p in own.items()}, rel=1e-3)
    assert failed["probabilities"] is None
    plain = ask(table, *(flag for flag in choosing(*choices) if flag != "--probabilities"))
    assert plain.rows == [{name: row[name] for name in row if name != "probabilities"} for row in done.rows]
    assert done.stats["tokens"] == plain.stats["tokens"]


def test_an_engine_that_scores_no_prompt_says_so(ask, table):
    assert "planned" in ask(table, *choosing("a", "b"), "--engine", "padded").rows[0]["error"]


def test_plan_counts_a_prompt_once_for_all_its_choices(warmbatch, ask, table, model_folder):
    planned = json.loads(warmbatch("plan", table, *choosing("a", "b"), "--model", model_folder, "--json").out)
    assert planned["tokens"]["prompt"] == ask(table, *choosing("a", "b")).stats["tokens"]["prompt"]


def test_a_model_that_may_think_first_gives_no_probabilities(ask, table, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    model = save_model(tmp_path / "thinker", tokenizer, vocab_size=len(tokenizer))
    assert "add --no-thinking" in ask(table, *choosing("a", "b"), model=model).rows[0]["error"]
    direct = ask(table, *choosing("a", "b"), "--no-thinking", model=model).rows[0]
    assert sum(direct["probabilities"].values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([*ASKING, "--n", 2], "--n would repeat one answer"),
        ([*ASKING, "--n", 129, "--temperature", 1], "128"),
        (["--embed", "text", "--n", 1], "--n does not apply to --embed"),
        (choosing(), "add --choice"),
        (choosing(*map(str, range(257))), "at most 256 choices"),
        ([*choosing("a"), "--thinking"], "cannot be combined"),
        ([*ASKING, "--output-column", "TEXT"], "has a column 'TEXT' already"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, table, flags, said):
    refused = ask(table, *flags)
    assert (refused.status, said in refused.err, "Loading" in refused.err) == (2, True, False), refused.err
