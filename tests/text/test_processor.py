"""Text in and out, with the model's tokens scripted."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.models.decoders import VOCABULARY, byte_level_tokenizer, sentencepiece_tokenizer
from warmbatch_worker.engines.base import Score
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chat, Encoding, Reporting, Request, Stopping
from warmbatch_worker.text.processor import ModelFacts, TextProcessor

BYTE_LEVEL, SENTENCEPIECE = byte_level_tokenizer(), sentencepiece_tokenizer()
HELLO = [{"role": "user", "content": "Hi"}]
both = pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, SENTENCEPIECE], ids=["byte-level", "sentencepiece"])


def processor_for(tokenizer):
    return TextProcessor(tokenizer, ModelFacts(200, 200, VOCABULARY, frozenset({1})))


def prompt_ids(prompt, today=0.0, max_tokens=5, **encoding):
    request = Request([prompt], 0, encoding=Encoding(**encoding), stopping=Stopping(max_tokens))
    return processor_for(BYTE_LEVEL).to_sequences(request, today)[0].prompt


def answer(tokenizer, tokens, prompt="The sky is", **stopping):
    processor = processor_for(tokenizer)
    request = Request([prompt], 0, stopping=Stopping(len(tokens), **stopping), reporting=Reporting(logprobs=0))
    (sequence,) = processor.to_sequences(request, 0.0)
    for token in tokens:
        if not sequence.finished:
            sequence.append(token, Score(-1.0, 1, []))
    return processor.to_result(request, [sequence]).answers[0].choices[0]


def tokens_after_a_word(tokenizer, text):
    lead, whole = (tokenizer.encode(part, add_special_tokens=False) for part in ("#", "#" + text))
    assert whole[: len(lead)] == lead
    return whole[len(lead) :]


def test_there_is_exactly_one_beginning_token():
    own = BYTE_LEVEL.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert prompt_ids(Chat(HELLO)) == own
    special = {"add_special_tokens": True}
    for ids in (own, *(prompt_ids(prompt, **special) for prompt in ("Hi", "<s>Hi", "", Chat(HELLO)))):
        assert (ids[0], ids.count(0)) == (0, 1)


def test_a_completion_keeps_its_leading_space_and_gains_none():
    blue, bird = SENTENCEPIECE.convert_tokens_to_ids(["▁blue", "bird"])
    assert answer(SENTENCEPIECE, [blue, bird]).text == " bluebird"
    assert answer(SENTENCEPIECE, [bird, blue]).text == "bird blue"
    assert answer(SENTENCEPIECE, [2, blue, 2, blue]).text == " blue blue"
    assert answer(SENTENCEPIECE, [blue, blue], Chat(HELLO)).text == "blue blue"


@both
@given(text=st.text("ab é☃😀\n語.", min_size=1, max_size=20))
def test_text_and_token_bytes_survive_characters_that_span_tokens(tokenizer, text):
    choice = answer(tokenizer, tokens_after_a_word(tokenizer, text))
    assert choice.text == text
    tokens = [position.token for position in choice.logprobs]
    assert b"".join(bytes(token.partial_bytes or token.text.encode()) for token in tokens) == text.encode()
    for position in choice.logprobs:
        assert position.token.partial_bytes or text.startswith(position.token.text, position.offset)


@both
@given(
    text=st.text("is a☃", min_size=1, max_size=25), stop=st.text("is a☃", min_size=1, max_size=3), keep=st.booleans()
)
def test_a_stop_string_cuts_at_its_first_place(tokenizer, text, stop, keep):
    choice = answer(tokenizer, tokens_after_a_word(tokenizer, text), stop=[stop], include_stop_str_in_output=keep)
    before, found, _ = text.partition(stop)
    assert choice.text == before + found * keep
    assert (choice.finish_reason, choice.stop_reason) == (("stop", stop) if found else ("length", None))


def test_the_earliest_of_several_stop_strings_wins():
    tokens = tokens_after_a_word(BYTE_LEVEL, " sky")
    assert len(tokens) == 1
    assert answer(BYTE_LEVEL, tokens, stop=["y", "k"]).text == " s"


def test_stop_strings_wait_for_min_tokens():
    choice = answer(BYTE_LEVEL, tokens_after_a_word(BYTE_LEVEL, "1.2.3.4"), stop=["."], min_tokens=2)
    assert choice.text == "1.2"


@both
def test_an_echo_is_the_prompt_itself_with_offsets_into_it(tokenizer):
    processor, prompt = processor_for(tokenizer), "The sky<end>a"
    reporting, encoding = Reporting(prompt_logprobs=0, echo=True), Encoding(add_special_tokens=True)
    request = Request([prompt], 0, stopping=Stopping(0), encoding=encoding, reporting=reporting)
    (sequence,) = processor.to_sequences(request, 0.0)
    sequence.prompt_scores = [Score(-1.0, 1, [])] * 4
    sequence.append(0)
    (answer,) = processor.to_result(request, [sequence]).answers
    assert (answer.prompt_text, [at.offset for at in answer.prompt_logprobs]) == (prompt, [0, 0, 3, 7, 12])


def test_truncation_keeps_the_side_that_was_asked_for():
    ids = list(range(10, 310))
    assert prompt_ids(ids, truncate_prompt_tokens=4) == ids[-4:]
    assert prompt_ids(ids, truncate_prompt_tokens=4, truncation_side="right") == ids[:4]
    assert prompt_ids(ids, truncate_prompt_tokens=-1, max_tokens=50) == ids[-150:]
    whole = BYTE_LEVEL.encode("The sky is blue")
    assert prompt_ids("The sky is blue", truncate_prompt_tokens=3, add_special_tokens=True) == [0, *whole[-2:]]


def test_templates_get_the_rows_variables_and_the_jobs_date():
    chat = Chat(HELLO, template_variables={"mood": "glad", "dated": True})
    assert BYTE_LEVEL.decode(prompt_ids(chat, today=86400 * 365)) == "<s>[glad]1971-01-01user: Hi<end>assistant:"


def test_a_final_message_can_be_left_open():
    chat = Chat([*HELLO, {"role": "assistant", "content": "Well"}], False, continue_final_message=True)
    assert BYTE_LEVEL.decode(prompt_ids(chat)) == "<s>user: Hi<end>assistant: Well"


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        (Chat(HELLO, template_variables={"chat_template": "{{ 7 * 7 }}"}), "`chat_template` is not one"),
        (Chat(HELLO, template_variables={"tokenize": True}), "`tokenize` is not one"),
        (Chat(HELLO, template_variables={"documents": [{"text": "x"}]}), "no place for `documents.0..text`"),
        ("", "no tokens"),
        ([5, VOCABULARY], f"token id {VOCABULARY}"),
        ([5] * 196, "196 tokens and the answer may take 5 more, but the context holds 200"),
        pytest.param("x" * 3_000_000, "3,000,000 characters", id="huge"),
    ],
)
def test_prompts_that_cannot_run(prompt, complaint):
    with pytest.raises(BadRequest, match=complaint):
        prompt_ids(prompt)
