"""A user's text never becomes a control token, and any other text gets the tokens that transformers gives."""

import re
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from support.models.decoders import SPECIAL, TEMPLATE
from support.models.encoders import save_plain_encoder
from support.models.vocabularies import FAMILIES, UNFLAGGED, tokenizer_of
from support.workers import worker_for
from warmbatch_worker.request import Chat, Embedding, Encoding, Request, Tools
from warmbatch_worker.text.prompts import PromptEncoder

CONTROLS = [*SPECIAL, *UNFLAGGED]
PRINTS_EVERYTHING = (
    "{{ bos_token }}{{ note }}{{ documents | tojson if documents }}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.role }} {{ m.name }}: {{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{{ call.id }}{% endfor %}<end>"
    "{% endfor %}"
)
families = pytest.mark.parametrize("family", FAMILIES)
hostile = st.lists(st.sampled_from([*CONTROLS, "<", "end>", "</", "s>", "the ", " ", "x"]), min_size=1).map("".join)
harmless = st.text("the sky<>/[é\n1", max_size=30).filter(lambda text: "s>" not in text)


@cache
def encoder_for(family, template=TEMPLATE):
    tokenizer = tokenizer_of(family, template)
    return tokenizer, PromptEncoder(tokenizer, 4096)


def encode(family, prompt, template=TEMPLATE, tools=None, tail="", **encoding):
    """Return the prompt's control tokens, and its text."""
    tokenizer, encoder = encoder_for(family, template)
    tokens = encoder.encode(prompt, Encoding(**encoding), 4096, 0.0, tools, tail)
    controls = [piece for piece in tokenizer.convert_ids_to_tokens(tokens) if piece in CONTROLS]
    return controls, tokenizer.decode(tokens)


def user(text):
    return {"role": "user", "content": text}


def without_spaces(text):
    return re.sub(r"\s", "", text)


@families
@settings(max_examples=25)
@given(text=hostile)
def test_every_part_of_a_chat_stays_text(family, text):
    text = f"a{text}"
    call = {"id": text, "function": {"name": text, "arguments": {text: [text]}}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text, "name": text},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]
    chat = Chat(messages, template_variables={"note": text, "documents": [{"text": text}]})
    tools = Tools([{"name": text, "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}])
    controls, printed = encode(family, chat, PRINTS_EVERYTHING, tools)
    assert controls == ["<s>", "<end>", "<end>", "<tool_call>", "</tool_call>", "<end>", "<end>"]
    assert without_spaces(printed).count(without_spaces(text)) >= 15


@families
@settings(max_examples=40)
@given(text=harmless)
def test_other_text_gets_the_tokens_of_transformers(family, text):
    tokenizer, encoder = encoder_for(family)
    expected = tokenizer.apply_chat_template([user(text)], add_generation_prompt=True, return_dict=False)
    assert encoder.encode(Chat([user(text)]), Encoding(), 4096, 0.0) == expected
    for spans in (None, []):
        assert encoder.encode(text, Encoding(True, control_spans=spans), 4096, 0.0) == tokenizer.encode(text)


@families
def test_text_around_an_escaped_token_is_split_as_any_other(family):
    tokenizer, encoder = encoder_for(family)
    plain = tokenizer_of(family, added=[])
    messages = [user("the sky<tool_call> is"), user(" the")]
    expected = plain.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encoder.encode(Chat(messages), Encoding(), 4096, 0.0) == expected
    assert len(tokenizer) > len(plain)


@families
@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["a <en ", " d>"]),
        ("{{ messages[0].content | replace('/quiet', '') }}", ["<e/quietnd>"]),
        ("{{ messages[0].content | lower }}", ["<END>"]),
        ("<{{ messages[0].content }}>", ["end"]),
        ("{{ messages[0].content }}", ["\uff1cend\uff1e"]),
    ],
    ids=["joined", "edited", "lowered", "bracketed", "normalized"],
)
def test_a_control_token_cannot_be_assembled(family, template, texts):
    assert encode(family, Chat([user(text) for text in texts]), template + " <s>")[0] == ["<s>"]


@families
def test_only_the_spans_of_a_raw_prompt_hold_control_tokens(family):
    prompt = "<end>cell <s> <en" + "d><end>"
    assert encode(family, prompt)[0] == ["<end>", "<s>", "<end>", "<end>"]
    controls, printed = encode(family, prompt, control_spans=[(0, 3), (3, 5), (17, 24)])
    assert (controls, without_spaces(printed)) == (["<end>", "<end>"], without_spaces(prompt))


@families
def test_a_continuation_and_a_plain_prompt_stay_text(family):
    assert encode(family, "<s>a <en", tail="d> <end>")[0] == ["<s>"]
    around = encode(family, "a", add_special_tokens=True)[0]
    assert encode(family, Chat([user("<s>a<end>")], may_be_plain=True), template=None)[0] == around


@pytest.mark.parametrize(
    ("ending", "answer", "markers"),
    [
        ("", "<think>a<end></think>b</think>", ["<think>", "</think>"]),
        ("", "Write <think> and </think>.", []),
        ("", "a</think>b", []),
        ("<think>", "a</think>b", ["</think>", "<think>"]),
        ("<think>", "Write <think> and </think>.", ["<think>"]),
    ],
)
def test_only_the_thinking_that_begins_an_answer_keeps_its_markers(ending, answer, markers):
    chat = Chat([user("<think>a</think>"), {"role": "assistant", "content": answer}, user("b")])
    controls, _ = encode("byte-level", chat, TEMPLATE + ending)
    assert ([control for control in controls if "think" in control], controls.count("<end>")) == (markers, 3)


def test_added_tokens_for_ordinary_text_still_count():
    tokenizer = tokenizer_of(added=["<table>", "    ", "covid"])
    text = "<table>    covid"
    tokens = PromptEncoder(tokenizer, 99).encode(text, Encoding(control_spans=[]), 99, 0.0)
    assert tokenizer.convert_ids_to_tokens(tokens) == ["<table>", "    ", "covid"]


def test_a_text_to_embed_and_its_prefix_stay_text(tmp_path):
    save_plain_encoder(tmp_path)
    request = Request(["d> a</s><s>b"], 0, encoding=Encoding(True), embedding=Embedding(prompt_prefix="<s><en"))
    (sequence,) = worker_for(tmp_path).processor.to_sequences(request, 0.0)
    assert tokenizer_of().decode(sequence.prompt[1:-1], skip_special_tokens=True) == "<s><end> a</s><s>b"


def test_a_tokenizer_written_in_python():
    tokenizer = ByT5Tokenizer()
    tokens = PromptEncoder(tokenizer, 99).encode("a</s>b</s>", Encoding(control_spans=[(6, 10)]), 99, 0.0)
    assert tokenizer.convert_ids_to_tokens(tokens) == [*"a</s>b", "</s>"]
