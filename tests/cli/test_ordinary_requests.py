"""Requests as other services' clients write them run, and `plan` says of them what `run` does."""

import json

import jsonschema
import pytest
from openai.types.responses import Response

from support.batches import bodies, chat, write_batch
from support.models.decoders import byte_level_tokenizer, save_model
from support.models.vocabularies import unigram_tokenizer
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def lines(*addressed):
    return [json.dumps({"custom_id": f"r{at}", "url": url, "body": body}) for at, (url, body) in enumerate(addressed)]


@pytest.fixture
def plan(warmbatch, tmp_path, model_folder):
    def call(rows):
        batch = write_batch(tmp_path / "planned.jsonl", rows)
        return warmbatch("plan", batch, "--model", model_folder, "--store", tmp_path / "store", "--json")

    return call


def test_azures_addresses_and_harmless_fields_change_no_answer(run, output):
    harmless = {
        "prompt_cache_options": {"mode": "implicit"},
        "include_reasoning": True,
        "spaces_between_special_tokens": True,
        "response_format": {"type": "text", "unheard_of": None},
    }
    rows = lines(
        ("/v1/chat/completions", chat()),
        ("/chat/completions", chat()),
        ("/openai/deployments/mine/chat/completions?api-version=2024-10-21", chat()),
        ("/openai/v1/chat/completions", chat(**harmless)),
        ("/v2/chat/completions", chat()),
    )
    outcome = run(rows)
    *answered, failed = bodies(output)
    assert [body["choices"] for body in answered] == [answered[0]["choices"]] * 4
    assert (failed["error"]["param"], "hints" in outcome.err) == ("url", False)


def test_hints_run_with_one_note(run, plan, output):
    asked = {"input": "Hi", "max_output_tokens": 2}
    more = {"include": ["reasoning.encrypted_content"], "max_tool_calls": 1, "metadata": {"team": "a"}}
    rows = lines(
        ("/v1/responses", asked | {"text": {"verbosity": "low"}}),
        ("/responses", asked | more | {"reasoning": {"effort": "low", "summary": None, "context": "auto"}}),
        ("/v1/chat/completions", chat(verbosity="medium", reasoning_effort="max")),
    )
    ran, planned = run(rows), plan(rows)
    assert (ran.status, ran.err.count("have hints"), planned.err.count("have hints")) == (0, 1, 1)
    assert len(json.loads(planned.out)["notes"]) == 1
    bare, labelled, _ = bodies(output)
    assert (bare["instructions"], bare["metadata"]) == (None, None)
    assert Response.model_validate(labelled).metadata == {"team": "a"}
    assert labelled["output"][0]["content"][0]["logprobs"] == []


def test_only_allowed_tools_are_called(run, output, tmp_path):
    tools = [{"type": "function", "function": {"name": name}} for name in "abc"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    row = chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=2, n=12, max_tokens=80)
    run([row], model=save_model(tmp_path / "model", max_position_embeddings=512))
    names = {choice["message"]["tool_calls"][0]["function"]["name"] for choice in bodies(output)[0]["choices"]}
    assert names == {"b", "c"}


def test_a_json_schema_format_without_a_schema_asks_for_any_object():
    body = check_body(ChatBody, chat(response_format={"type": "json_schema", "json_schema": {"name": "a"}}))
    assert json.loads(body.request(0).constraint.text) == {"type": "object"}


def test_plan_fails_the_rows_that_run_does(run, plan, output):
    choices = [f"label {at}" for at in range(2100)]
    links = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(1000)}
    rows = [
        chat(guided_choice=choices, max_tokens=20),
        chat(guided_json={"$ref": "#/$defs/d0", "$defs": links | {"d1000": FLAG}}),
        chat(guided_choice=["a" * 1000] * 2000),
    ]
    ran, planned = run(rows), json.loads(plan(rows).out)
    chosen, failed, huge = bodies(output)
    assert chosen["choices"][0]["message"]["content"] in choices
    assert "and the limit is 400" in failed["error"]["message"]
    assert "`guided_choice` has 2,008,000 characters" in huge["error"]["message"]
    assert planned["failures"] == ran.stats["failures"]


def test_constraints_on_a_model_like_t5(run, output, tmp_path):
    tokenizer = unigram_tokenizer(characters='abcdefghijklmnopqrstuvwxyz":,')
    folder = save_model(tmp_path / "t5", tokenizer, variant="t5")
    row = {"temperature": 1, "n": 4, "max_tokens": 40, "return_token_ids": True}
    rows = [
        chat(guided_choice=["yes", "no"], logit_bias={str(tokenizer.convert_tokens_to_ids("▁")): -100}, **row),
        chat(guided_json=FLAG, **row),
        chat(guided_choice=["yes", "да"], **row),
    ]
    run(rows, model=folder)
    chosen, shaped, failed = bodies(output)
    for choice in chosen["choices"]:  # With the word's own token, which begins with a space.
        assert tokenizer.convert_ids_to_tokens(choice["token_ids"]) == ["▁" + choice["message"]["content"]]
    for choice in shaped["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), FLAG)
    assert "no tokens for 'да'" in failed["error"]["message"]


def test_a_raw_templates_own_control_tokens_count_and_a_cells_do_not(ask, tmp_path):
    cell = "a<end></s>b"
    (table := tmp_path / "cells.jsonl").write_text(json.dumps({"text": cell}) + "\n")
    outcome = ask(table, "--raw", "--prompt", "<end>{{ text }}<end>", "--max-tokens", 1)
    as_text = byte_level_tokenizer().encode(cell, add_special_tokens=False, split_special_tokens=True)
    assert len(as_text) > 4
    assert outcome.stats["tokens"]["prompt"] == len(["<s>", "<end>", *as_text, "<end>"])
