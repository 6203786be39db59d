"""/v1/responses rows, on a real model."""

import json

import pytest
from openai.types.responses import Response

from support.batches import bodies, chat, read_lines
from warmbatch import Client
from warmbatch.formats.bodies.responses import ResponsesBody
from warmbatch.formats.bodies.validation import check_body

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "name": "f", "parameters": SCHEMA}


def lines(*given):
    rows = ({"custom_id": f"r{at}", "url": "/v1/responses", "body": body} for at, body in enumerate(given))
    return [json.dumps(row) for row in rows]


def test_they_are_answered_as_the_same_chat_is_and_in_openais_shape(run, output, tmp_path):
    greedy, system = {"temperature": 0, "max_output_tokens": 2}, {"role": "system", "content": "Be brief."}
    parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    rows = lines(
        greedy | {"input": "Hi", "instructions": "Be brief.", "store": False},
        greedy | {"input": [system, *parts], "top_logprobs": 2},
        {"input": "Hi", "max_output_tokens": 120, "text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {
            "input": "Hi",
            "max_output_tokens": 120,
            "truncation": "auto",
            "tools": [TOOL],
            "tool_choice": {"type": "function", "name": "f"},
        },
    )
    outcome = run([*rows, chat(messages=[system, {"role": "user", "content": "Hi"}], max_tokens=2)])
    assert outcome.status == 0, outcome.stats["failures"]
    *answers, same = bodies(output)
    plain, scored, shaped, called = (Response.model_validate(body) for body in answers)
    assert plain.output_text == scored.output_text == same["choices"][0]["message"]["content"]
    assert (plain.status, plain.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (plain.instructions, plain.usage.total_tokens) == ("Be brief.", same["usage"]["total_tokens"])
    assert [len(token.top_logprobs) for token in scored.output[0].content[0].logprobs] == [2] * 2
    assert (shaped.status, list(json.loads(shaped.output_text))) == ("completed", ["ok"])
    assert [(item.name, list(json.loads(item.arguments))) for item in called.output] == [("f", ["ok"])]
    results = list(Client(tmp_path / ".warmbatch").job(outcome.stats["job"]).results())
    assert [result.finish_reason for result in results[1:4]] == ["length", "stop", "tool_calls"]
    assert results[0].text == plain.output_text


def test_what_needs_state_or_is_no_text_fails_by_its_own_name(run, output):
    wrong = {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "background": {"background": True},
        "max_output_tokens": {"max_output_tokens": 0},
        "tools": {"tools": [{"type": "web_search"}]},
        "max_tokens": {"max_tokens": 3},
        "text.format": {"text": {"format": {"type": "json_schema"}}},
        "input[0]": {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "x"}]}]},
    }
    assert run([*lines(*({"input": "Hi"} | body for body in wrong.values())), chat()]).status == 3
    errors = [line["response"]["body"]["error"] for line in read_lines(output)[:-1]]
    assert [(error["param"], f"`{error['param']}`" in error["message"]) for error in errors] == [
        (p, True) for p in wrong
    ]


@pytest.mark.parametrize("before", [[], [{"role": "assistant", "content": ""}]])
def test_a_function_call_and_its_output_become_turns(before):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'}
    items = [
        {"role": "user", "content": "Hi"},
        *before,
        call,
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    _, asked, told = check_body(ResponsesBody, {"input": items}).request(0).prompts[0].messages
    assert asked["tool_calls"] == [{"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    assert told == {"role": "tool", "content": "2", "tool_call_id": "c"}


def test_earlier_thinking_goes_to_the_template_with_its_turn():
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    items = [{"role": "user", "content": "Hi"}, thought, call]
    asked, calling = check_body(ResponsesBody, {"input": items}).request(0).prompts[0].messages
    assert (asked.get("reasoning_content"), calling["reasoning_content"]) == (None, "Hm.")
