"""A huge text that is truncated gets the whole text's tokens, and little of it is tokenized."""

import random

import pytest

from support.models.vocabularies import FAMILIES, tokenizer_of
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Encoding
from warmbatch_worker.text import tokenizing
from warmbatch_worker.text.prompts import PromptEncoder

WORDS = random.Random(0).choices(["the", "sky", "bluebird,", "é☃", "12345", "\n\n", "  ", "<b>"], k=8000)
TEXTS = {
    "words": " ".join(WORDS),
    "one-word": "A:" + "thesky" * 28_001,
    "gap": "the sky" + " " * 170_001 + "is blue",
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", TEXTS)
def test_the_tokens_are_those_of_the_whole_text(family, name):
    tokenizer = tokenizer_of(family)
    encoder, messages = PromptEncoder(tokenizer, 256), [{"role": "user", "content": TEXTS[name]}]
    whole = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for side, expected in (("left", whole[-100:]), ("right", whole[:100])):
        assert encoder.encode(Chat(messages), Encoding(False, 100, side), 256, 0.0) == expected


@pytest.mark.parametrize("unit", ["the sky ", "x", "<end>"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_little_of_a_huge_message_is_tokenized(unit, side, monkeypatch):
    encoder, lengths = PromptEncoder(tokenizer_of(), 256), []
    encode = encoder._text.encode
    monkeypatch.setattr(encoder._text, "encode", lambda text: lengths.append(len(text)) or encode(text))
    chat = Chat([{"role": "user", "content": unit * (2_000_000 // len(unit))}])
    assert len(encoder.encode(chat, Encoding(False, 100, side), 256, 0.0)) == 100
    assert max(lengths) < 150_000


def test_a_long_text_that_makes_too_few_tokens_fails_the_row(monkeypatch):
    monkeypatch.setattr(tokenizing, "_ALWAYS_COUNTED_CHARACTERS", 10_000)
    encoder = PromptEncoder(tokenizer_of("wordpiece"), 256)
    with pytest.raises(BadRequest, match="fewer than 101 tokens"):
        encoder.encode(("a" + " " * 5000) * 40, Encoding(False, 100, "right"), 256, 0.0)
