"""Constraints, tools and thinking, on real engines with a random model, which heeds nothing by itself."""

import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from support.batches import bodies, chat, completion
from support.models.decoders import TEMPLATE, byte_level_tokenizer, save_model, sentencepiece_tokenizer
from support.workers import choices, worker_for
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.text.constraints.matching import GrammarCompiler

ENGINES = {
    "planned": {},
    "padded": {"engine": "padded"},
    "static": {"static_shapes": True, "max_num_batched_tokens": 32},
}
LABEL = {"type": "object", "properties": {"is_urgent": {"type": "boolean"}}, "required": ["is_urgent"]}
SHORT = {"type": "string", "maxLength": 3}
TOOLS = [
    {"type": "function", "function": {"name": "flag", "parameters": LABEL}},
    {"type": "function", "function": {"name": "wait"}},
]


def requests(*rows):
    return [check_body(ChatBody, row).request(default_seed=at) for at, row in enumerate(rows)]


def answers(worker, *rows):
    return [choice for own in choices(worker, requests(*rows)) for choice in own]


@pytest.fixture(scope="module")
def workers(model_folder):
    return {name: worker_for(model_folder, **settings) for name, settings in ENGINES.items()}


leaves = st.sampled_from(
    [
        SHORT,
        {"type": "boolean"},
        {"type": ["null", "boolean"]},
        {"enum": ["a b", 'é"', 3]},
        {"type": "integer", "minimum": -5, "maximum": 120},
        {"type": "string", "pattern": "^[A-C]{2}$"},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items, "maxItems": 2}, inner)
        | st.builds(lambda one, other: {"anyOf": [one, other]}, inner, inner)
        | st.builds(lambda a, b: {"type": "object", "properties": {"a": a, "b c": b}, "required": ["a"]}, inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(schemas)
def test_a_row_that_stops_satisfies_its_schema_and_the_engines_agree(workers, schema):
    row = chat(structured_outputs={"json": schema}, temperature=1.0, n=2, max_tokens=200)
    planned, padded = (answers(workers[name], row) for name in ("planned", "padded"))
    assert planned == padded
    for choice in planned:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.text), schema)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r" [0-9]{3}-(é|🙂)"}, r" [0-9]{3}-(é|🙂)"),
        ({"structured_outputs": {"choice": ["the", "the sky", "🙂"]}}, "the|the sky|🙂"),
        ({"guided_choice": ["only this"]}, "only this"),
        ({"guided_grammar": 'root ::= "x" [ab] "!"'}, "x[ab]!"),
        ({"structured_outputs": {"grammar": 'start: "x" /[ab]/'}}, "x[ab]"),
        ({"guided_json": json.dumps(LABEL), "guided_whitespace_pattern": ""}, '{"is_urgent":(true|false)}'),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": LABEL}}},
            '{"is_urgent": (true|false)}',
        ),
    ],
)
def test_each_spelling(workers, engine, fields, pattern):
    for choice in answers(workers[engine], chat(temperature=1.0, n=4, max_tokens=60, **fields)):
        assert (choice.finish_reason, bool(re.fullmatch(pattern, choice.text))) == ("stop", True), choice


def test_a_model_that_prefers_whitespace_or_its_end_still_closes_the_object(workers):
    tokenizer = byte_level_tokenizer()
    bias = dict.fromkeys([*tokenizer.encode("\n", add_special_tokens=False), tokenizer.encode(" ")[-1], 1], 100)
    (choice,) = answers(workers["planned"], chat(guided_json=LABEL, max_tokens=200, logit_bias=bias))
    assert (choice.finish_reason, list(json.loads(choice.text)), choice.token_count < 25) == (
        "stop",
        ["is_urgent"],
        True,
    )
    bias = {tokenizer.encode("}")[-1]: 100}
    assert answers(workers["planned"], chat(response_format={"type": "json_object"}, logit_bias=bias))[0].text == "{}"


@pytest.mark.parametrize("engine", ENGINES)
def test_cut_off_json_is_left_as_it_is(workers, engine):
    names = ["first", "second", "third", "fourth", "fifth"]
    schema = {"properties": {name: {"type": "string"} for name in names}, "required": names, "type": "object"}
    (choice,) = answers(workers[engine], chat(guided_json=schema, max_tokens=6))
    assert (choice.finish_reason, choice.token_count, '{"first": "'.startswith(choice.text)) == ("length", 6, True)


@pytest.mark.parametrize("text", ["a</s>b", "x<s>y"])
def test_a_choice_that_spells_a_special_token_is_written_as_text(workers, text):
    sequences = (worker := workers["planned"]).processor.to_sequences(
        asked := requests(chat(guided_choice=[text], max_tokens=20))[0], 0.0
    )
    run_to_end(worker.engine, sequences)
    result = worker.processor.to_result(asked, sequences)
    assert result.answers[0].choices[0].text == text


def test_forced_tokens_cost_no_step_and_a_grammar_is_compiled_once(model_folder, monkeypatch):
    compiled, compile_anew = [], GrammarCompiler._compile_anew
    monkeypatch.setattr(GrammarCompiler, "_compile_anew", lambda *given: compiled.append(given) or compile_anew(*given))
    worker, steps = worker_for(model_folder), []
    forward = worker.engine.backend.forward
    worker.engine.backend.forward = lambda step: steps.append(step) or forward(step)
    row = chat(guided_regex="0123456789[xy]0123456789[xy]9876543210", max_tokens=50)
    quick = answers(worker, row, row, row)
    assert (quick[0].token_count, len(steps), len(compiled)) == (32, 2, 1)
    (scored,) = answers(worker, row | {"logprobs": True})
    assert (scored.text, len(scored.logprobs), len(steps)) == (quick[0].text, 32, 2 + 32)


def test_sentencepiece_keeps_the_space_that_the_grammar_asked_for(tmp_path):
    folder = save_model(tmp_path, sentencepiece_tokenizer())
    config = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = {piece: at for at, (piece, _) in enumerate(config["model"]["vocab"]) if piece != "a" or at}
    config["model"] = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    (folder / "tokenizer.json").write_text(json.dumps(config))
    found = answers(worker_for(folder), chat(guided_regex=" (sky|blue)é", temperature=1.0, n=4, max_tokens=30))
    assert {choice.text for choice in found} <= {" skyé", " blueé"}


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"guided_json": {"type": "array", "contains": {}, "x-guidance": {"lenient": True}}}, "`contains`"),
        ({"guided_json": {"$ref": "file:///etc/hostname"}}, "cannot be enforced"),
        ({"guided_regex": "(?<=a"}, "cannot be enforced"),
        ({"guided_grammar": "root ::= ("}, "cannot be enforced"),
        ({"guided_json": LABEL, "guided_whitespace_pattern": "[ ?]"}, "only spaces, tabs"),
        ({"thinking_token_budget": 5}, "no tokens that mark its thinking"),
    ],
)
def test_what_cannot_be_enforced_fails_its_row(workers, fields, said):
    with pytest.raises(BadRequest, match=said):
        answers(workers["planned"], chat(**fields))


def test_a_search_refuses_a_constraint(run, output):
    run([completion(guided_choice=["a", "b"])], "--num-beams", 2)
    assert "--num-beams takes no constraint" in bodies(output)[0]["error"]["message"]


def saved_with(folder, tokens, template):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(tokens)
    tokenizer.chat_template = template
    return save_model(folder, tokenizer, vocab_size=len(tokenizer) + 3, max_position_embeddings=1024), tokenizer


@pytest.mark.parametrize(
    ("tokens", "call", "opening"),
    [
        ([], "", "<tool_call>"),
        (["<tool_call>", "</tool_call>"], "<tool_call>{{ call | tojson }}</tool_call>", "<tool_call>"),
        (["[TOOL_CALLS]"], "[TOOL_CALLS][{{ call | tojson }}]", "[TOOL_CALLS]"),
        ([], '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }} }', "{"),
    ],
    ids=["no-place-for-tools", "tagged", "listed", "bare"],
)
def test_tool_calls_in_each_style(run, output, tmp_path, tokens, call, opening):
    each_call = "{% for m in messages %}{% for call in m.tool_calls | map(attribute='function') %}"
    with_tools = "{{ tools | tojson if tools }}" + each_call + call + "{% endfor %}{% endfor %}"
    template = with_tools + TEMPLATE if call else TEMPLATE
    folder, tokenizer = saved_with(tmp_path / "model", tokens, template)
    ending = {1: 50, tokenizer.encode("]")[-1]: 50}
    row = chat(tools=TOOLS, temperature=1.0, max_tokens=300, logit_bias=ending, return_token_ids=True)
    tempted = {tokenizer.encode(opening)[1]: 100} if len(tokenizer.encode(opening)) == 2 else ending
    rows = [
        row | {"tool_choice": "required", "n": 3},
        row | {"tool_choice": {"type": "function", "function": {"name": "flag"}}},
        row | {"logit_bias": tempted, "parallel_tool_calls": False},
        row | {"guided_json": {"const": 7}, "logit_bias": {tokenizer.encode("7")[-1]: 100}},
        row | {"tool_choice": "none"},
        row | {"tool_choice": "required", "max_tokens": 4},
    ]
    assert run(rows, model=folder).status == 0
    required, named, auto, answered, none, cut = (ChatCompletion(**body) for body in bodies(output))
    for choice in (*required.choices, *named.choices, *auto.choices * (tempted != ending)):
        assert (choice.finish_reason, choice.message.content, len(choice.message.tool_calls)) == ("tool_calls", None, 1)
        function = choice.message.tool_calls[0].function
        jsonschema.validate(json.loads(function.arguments), LABEL if function.name == "flag" else {"const": {}})
    assert named.choices[0].message.tool_calls[0].function.name == "flag"
    assert (answered.choices[0].message.content, answered.choices[0].finish_reason) == ("7", "stop")
    assert (cut.choices[0].finish_reason, cut.choices[0].message.tool_calls) == ("length", None)
    assert (none.choices[0].message.tool_calls, none.usage.prompt_tokens < named.usage.prompt_tokens) == (None, True)


def test_a_call_that_opens_in_plain_text_is_held_to_its_tool(tmp_path):
    folder, tokenizer = saved_with(tmp_path, [], TEMPLATE)
    worker, (request,) = worker_for(folder), requests(chat(tools=TOOLS, max_tokens=200))
    (sequence,) = worker.processor.to_sequences(request, 0.0)
    for token in tokenizer.encode('Let me. <tool_call>\n{"name": "w', add_special_tokens=False):
        assert sequence.grammar_state.token_mask()[token]
        sequence.append(token)
    assert not sequence.grammar_state.token_mask()[1]
    sequence.append_forced()
    for token in tokenizer.encode(
        '\n<tool_call>\n{"name": "flag", "arguments": {"is_urgent": t', add_special_tokens=False
    ):
        sequence.append(token)
    sequence.append_forced()
    assert sequence.grammar_state.token_mask()[1]
    sequence.append(1)
    (choice,) = worker.processor.to_result(request, [sequence]).answers[0].choices
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    assert (choice.text, calls) == ("Let me.", [("wait", "{}"), ("flag", '{"is_urgent": true}')])


@pytest.mark.parametrize("engine", ["planned", "padded"])
@pytest.mark.parametrize(
    "tail",
    ["<think>\n", "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"],
    ids=["opens", "switch"],
)
def test_reasoning(run, output, tmp_path, engine, tail):
    folder, tokenizer = saved_with(tmp_path / "model", ["<think>", "</think>"], TEMPLATE + tail + "{# #}")
    opener, closer, x = (tokenizer.encode(text)[-1] for text in ("<think>", "</think>", "x"))
    # It opens its thinking if it may, and then writes x for ever.
    row = chat(max_tokens=40, logit_bias={opener: 100 * ("if" in tail), x: 90, closer: -100}, presence_penalty=0)
    row |= {"bad_words": ["<think><think>", "x<think>"]} if "if" in tail else {}
    rows = [
        row,
        row | {"thinking_token_budget": 3, "stop": "xx"},
        row | {"thinking_token_budget": 3, "guided_json": LABEL, "logit_bias": row["logit_bias"] | {1: 95}},
        row | {"reasoning_effort": "none", "guided_choice": ["yes", "no"]},
    ]
    assert run(rows, "--engine", engine, model=folder).status == 0
    endless, stopped, constrained, off = (body["choices"][0] for body in bodies(output))
    assert (endless["finish_reason"], endless["message"]["content"]) == ("length", "")
    assert set(endless["message"]["reasoning"]) == {"x"}
    assert (stopped["message"]["reasoning"], stopped["stop_reason"]) == ("xxx", "xx")
    assert (constrained["message"]["reasoning"], constrained["finish_reason"]) == ("xxx", "stop")
    jsonschema.validate(json.loads(constrained["message"]["content"]), LABEL)
    assert bodies(output)[0]["usage"]["completion_tokens_details"] == {"reasoning_tokens": 40}
    assert (off["message"]["content"] in ("yes", "no"), "reasoning" in off["message"]) == (True, False)
