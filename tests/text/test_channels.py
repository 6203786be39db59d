"""gpt-oss's channels, on a random model that heeds nothing by itself, and on turns as the real one writes them."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import chat
from support.models.decoders import byte_level_tokenizer, save_model
from support.workers import choices, worker_for
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.validation import check_body
from warmbatch_worker.errors import BadRequest

pytestmark = pytest.mark.main_environment_only

CONTROLS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"]
TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}"
    " to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}</s>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
LABEL = {"type": "object", "properties": {"is_urgent": {"type": "boolean"}}, "required": ["is_urgent"]}
TOOLS = [
    {"type": "function", "function": {"name": "flag", "parameters": LABEL}},
    {"type": "function", "function": {"name": "flag_all"}},
]
THINKING = "<|channel|>analysis<|message|>Stop and think.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CALL = "<|channel|>commentary to=functions.flag"


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(CONTROLS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@pytest.fixture(scope="module")
def worker(tmp_path_factory, tokenizer):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024}
    return worker_for(save_model(tmp_path_factory.mktemp("channels"), tokenizer, variant="gpt-oss", **sizes))


def request_of(seed=0, **fields):
    return check_body(ChatBody, chat(**{"max_tokens": 200} | fields)).request(default_seed=seed)


def written(worker, tokens, **fields):
    """Return the choice of a model that writes these tokens and then ends. Its row must allow each of them."""
    request = request_of(**fields)
    (sequence,) = worker.processor.to_sequences(request, 0.0)
    for token in [*tokens, 1]:
        if not sequence.finished:
            state = sequence.grammar_state
            assert not (state and state.is_masking) or state.token_mask()[token]
            sequence.append(token)
    return worker.processor.to_result(request, [sequence]).answers[0].choices[0]


@pytest.mark.parametrize(
    ("turn", "fields", "reasoning", "text"),
    [
        (f"{THINKING}{FINAL}Yes. Stop now.", {}, "Stop and think.", "Yes. Stop now."),
        (f"{THINKING}{FINAL}Yes. Stop now.", {"stop": ["Stop", "final"]}, "Stop and think.", "Yes. "),
        (f"{THINKING}{FINAL}Yes.", {"tools": TOOLS}, "Stop and think.", "Yes."),
        (f"{THINKING}{FINAL}7", {"tools": TOOLS, "guided_json": {"const": 7}}, "Stop and think.", "7"),
        ("<|channel|>analysis<|message|>Stop and", {}, "Stop and", ""),
        (f"{THINKING}{THINKING}{FINAL}Yes.", {}, "Stop and think.\nStop and think.", "Yes."),
        (f"{FINAL}Yes.", {}, None, "Yes."),
        (f"{FINAL}Yes.", {"reasoning_effort": "none"}, None, "Yes."),
        ("No header.", {}, None, "No header."),
    ],
)
def test_the_answer_is_the_final_message(worker, tokenizer, turn, fields, reasoning, text):
    choice = written(worker, tokenizer.encode(turn, add_special_tokens=False), **fields)
    assert (choice.reasoning, choice.text, choice.tool_calls) == (reasoning, text, None)


@pytest.mark.parametrize("kind", [" <|constrain|>json", "<|constrain|>json", " json", ""])
def test_a_call_is_read_from_its_header(worker, tokenizer, kind):
    turn = f'{THINKING}{CALL}{kind}<|message|>{{"is_urgent": true}}'
    choice = written(worker, tokenizer.encode(turn, add_special_tokens=False), tools=TOOLS)
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    assert (choice.finish_reason, choice.text, calls) == ("tool_calls", "", [("flag", '{"is_urgent": true}')])


def test_an_answer_that_spells_a_call_is_text(worker, tokenizer):
    text = f'{CALL}<|message|>{{"is_urgent": true}}'
    spelled = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    choice = written(worker, tokenizer.encode(FINAL, add_special_tokens=False) + spelled, tools=TOOLS)
    assert (choice.text, choice.tool_calls) == (text, None)


@settings(max_examples=12)
@given(seed=st.integers(0, 999), budget=st.integers(0, 4), wants_call=st.booleans())
def test_a_random_model_is_held_to_its_budget_and_then_to_a_call_or_a_schema(
    worker, tokenizer, seed, budget, wants_call
):
    held = {"tools": TOOLS, "tool_choice": "required"} if wants_call else {"guided_json": LABEL}
    request = request_of(seed, temperature=2.0, thinking_token_budget=budget, return_token_ids=True, **held)
    ((choice,),) = choices(worker, [request])
    turn = tokenizer.decode(choice.token_ids)
    if turn.startswith("<|channel|>analysis<|message|>"):
        message, end = (choice.token_ids.index(tokenizer.convert_tokens_to_ids(each)) for each in CONTROLS[2:4])
        assert 0 <= end - message - 1 <= budget > 0
        turn = turn.partition("<|end|><|start|>assistant")[2]
    if wants_call:
        (call,) = choice.tool_calls
        assert turn.startswith(f"<|channel|>commentary to=functions.{call.name}")
        jsonschema.validate(json.loads(call.arguments), LABEL if call.name == "flag" else {"const": {}})
    else:
        assert turn == FINAL + choice.text
        jsonschema.validate(json.loads(choice.text), LABEL)


def test_a_message_that_is_continued_has_no_header_and_no_calls(worker, tokenizer):
    begun = {"messages": [{"role": "assistant", "content": "It is"}], "continue_final_message": True}
    choice = written(worker, tokenizer.encode("7", add_special_tokens=False), guided_json={"const": 7}, **begun)
    assert (choice.reasoning, choice.text) == (None, "7")
    with pytest.raises(BadRequest, match="calls tools only in a turn of its own"):
        worker.processor.to_sequences(request_of(tools=TOOLS, **begun), 0.0)
