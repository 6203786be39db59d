import gzip
import json
import os
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.batches import chat, completion, line
from warmbatch.formats import text_files
from warmbatch.formats.bodies.chat import ChatBody
from warmbatch.formats.bodies.completions import CompletionBody
from warmbatch.formats.bodies.fields import MAX_N
from warmbatch.formats.openai.reader import read_rows
from warmbatch.formats.openai.writer import Origin, result_line
from warmbatch.formats.row import Row
from warmbatch.formats.text_files import open_lines
from warmbatch.storage import records
from warmbatch.storage.files.local import LocalFile
from warmbatch_worker.errors import Refused

GOOD = line("good", chat())


def read(content, seed=0, encoding=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "batch")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_lines(LocalFile(path), encoding) as file:
            return list(read_rows(file, seed, None))


@settings(max_examples=200)
@given(
    prompts=st.lists(st.text(), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    mark=st.sampled_from(["", "\ufeff"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    blank=st.sampled_from([[], [""], [" \t", ""]]),
    final=st.booleans(),
    zipped=st.booleans(),
)
@example(["a\u2028b\x85c\x0c"], "utf-8", "", "\n", [], True, False)
def test_a_file_reads_the_same_however_it_was_saved(prompts, encoding, mark, ending, blank, final, zipped):
    clean = [line(f"id{at}", completion(prompt)) for at, prompt in enumerate(prompts)]
    raw = [part for text in clean for part in (*blank, json.dumps(json.loads(text), ensure_ascii=False))]
    content = (mark + ending.join(raw) + ending * final).encode(encoding)
    rows = read(gzip.compress(content) if zipped else content, encoding=None if mark else encoding)
    assert [row.request.prompts for row in rows] == [[prompt] for prompt in prompts]
    assert [row.request for row in rows] == [row.request for row in read("\n".join(clean))]
    assert [(row.index, row.line) for row in rows] == [(at, (at + 1) * (len(blank) + 1)) for at in range(len(rows))]


@given(junk=st.binary(min_size=1).map(lambda junk: b"?" + junk.replace(b"\n", b"").replace(b"\r", b"")))
def test_a_line_of_junk_costs_that_line_alone(junk):
    rows = read(b"\n".join([GOOD.encode(), junk, GOOD.encode()]))
    assert [(row.line, row.failure is None) for row in rows] == [(1, True), (2, False), (3, True)]


words = st.sampled_from(["role", "user", "content", "type", "text", "function", "arguments", "tool_calls", "5"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=600)
@given(
    body=st.sampled_from([chat(), completion()]),
    field=st.sampled_from(sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "tools"})),
    value=values,
    place=st.sampled_from(["body"] * 6 + ["custom_id", "url", "method", "content", "tool_calls"]),
)
def test_any_value_anywhere_gives_a_row_that_can_be_stored(body, field, value, place):
    if place in ("content", "tool_calls"):
        body = chat(messages=[{"role": "assistant", "content": "x", place: value}])
    fields = json.loads(line("id", body))
    fields |= {"body": body | {field: value}} if place == "body" else {place: value}
    (row,) = read(json.dumps(fields))
    assert (row.request is None) != (row.failure is None)
    assert records.decode(Row, records.encode(row), "key") == row
    if row.failure:
        assert json.loads(result_line(row, row.failure, Origin("job", "model", 0)))["response"]["status_code"] == 400


@pytest.mark.parametrize(
    ("body", "param", "complaint"),
    [
        (chat(max_tokens=-1), "max_tokens", "greater than or equal to 0, but is -1"),
        (chat(max_tokens=0), "max_tokens", "at least 1"),
        (chat(max_tokens="5"), "max_tokens", 'valid integer, but is "5"'),
        (chat(max_tokens=True), "max_tokens", "valid integer"),
        (chat(n=MAX_N + 1), "n", str(MAX_N)),
        (chat(n=10**30), "n", str(MAX_N)),
        (chat(temperature=3), "temperature", "less than or equal to 2"),
        (chat(temprature=1), "temprature", "did you mean `temperature`"),
        (chat(messages=[]), "messages", "at least 1 item"),
        (chat(messages=None), "messages", "missing"),
        (chat(messages=["Hi"]), "messages[0]", "JSON object"),
        (chat(messages=[{"role": "user"}]), "messages[0].content", "must be a string"),
        (chat([{"type": "input_audio", "input_audio": {}}]), "messages[0].content", "`input_audio`"),
        (chat([{"type": "image_url", "image_url": "x"}]), "messages[0].content", "must look like"),
        (chat(top_logprobs=2), "top_logprobs", "needs `logprobs: true`"),
        (chat(min_tokens=7), "min_tokens", "above `max_tokens`"),
        (chat(stop=[""]), "stop[0]", "at least 1 character"),
        (chat(logit_bias={"the": 1}), "logit_bias.the", "valid integer"),
        (chat(continue_final_message=True, add_generation_prompt=True), "continue_final_message", "both"),
        (chat(response_format={"type": "json_schema"}), "response_format", "takes `json_schema`"),
        (chat(guided_regex="a", structured_outputs={"choice": ["a"]}), "structured_outputs.choice", "be combined"),
        (chat(structured_outputs={"structural_tag": "x"}), "structured_outputs.structural_tag", "not supported"),
        (chat(guided_json="{"), "guided_json", "not valid JSON"),
        (chat(guided_regex="a", stop="a"), "stop", "breaks its constraint"),
        (chat(guided_choice=["a"], ignore_eos=True), "ignore_eos", "breaks its constraint"),
        (chat(guided_whitespace_pattern=" "), "structured_outputs", "is for JSON"),
        (chat(tool_choice="required"), "tool_choice", "with `tools`"),
        (chat(tools=[{"type": "function"}]), "tools[0].function", "missing"),
        (chat(reasoning_effort="some"), "reasoning_effort", "'low'"),
        (chat(chat_template="{{ 1 }}"), "chat_template", "not supported"),
        (chat(trust_remote_code=True), "trust_remote_code", "not supported"),
        (completion(suffix="end"), "suffix", "not supported"),
        (completion([]), "prompt", "not empty"),
        (completion(["a", 5]), "prompt", "must be a string"),
        (completion(n=3, best_of=2), "best_of", "below `n`"),
        (completion(["a"] * 200, n=200), "prompt", "16,384 answers"),
    ],
)
def test_a_wrong_field_is_named(body, param, complaint):
    (row,) = read(line("id", body))
    assert (row.custom_id, row.failure.param) == ("id", param)
    assert complaint in row.failure.message


@pytest.mark.parametrize(
    ("text", "custom_id", "complaint"),
    [
        (GOOD[:40], None, "not valid JSON"),
        ("[1, 2]", None, "one JSON object"),
        (GOOD.replace('"good"', "7"), None, "`custom_id` must be a string"),
        ('{"custom_id": "good"}', "good", "`url` is missing"),
        (GOOD.replace("POST", "GET"), "good", "POST"),
        (GOOD.replace("chat/completions", "images"), "good", '"/v1/images"'),
        (GOOD.replace('"method"', '"seed": 1, "method"'), "good", "`seed` belongs inside `body`"),
        (GOOD.replace(": 0}", ": NaN}"), "good", "not valid JSON"),
        (GOOD.replace(": 0}", ": 1e999}"), "good", "finite"),
        (GOOD.replace("Hi", "\\ud83d"), "good", "not valid JSON"),
        (GOOD.replace("Hi", "caf\xe9").encode("latin-1"), "good", "save the file as UTF-8"),
        (line("deep", chat(metadata=json.loads("[" * 63 + "]" * 63))), "deep", "64 levels"),
        pytest.param("[" * 1_000_000, None, "64 levels", id="bottomless"),
    ],
)
def test_a_wrong_line_says_why(text, custom_id, complaint):
    (row,) = read(text)
    assert row.custom_id == custom_id
    assert complaint in row.failure.message


def test_fields_that_ask_for_nothing_pass():
    extras = {"user": "u", "metadata": json.loads("[" * 62 + "]" * 62), "stream": False, "tools": [], "seed": -1}
    extras |= {"stop": None, "response_format": {"type": "text"}, "top_k": -1, "max_tokens": 6.0}
    assert read(line("id", chat(**extras))) == read(line("id", chat()))


def test_messages_reach_the_template_in_its_own_terms():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    (row,) = read(line("id", chat(messages=messages, max_completion_tokens=3)))
    system, assistant = row.request.prompts[0].messages
    assert system == {"role": "system", "content": "a\nb"}
    assert assistant["tool_calls"][0]["function"]["arguments"] == {"x": 1}
    assert row.request.stopping.max_tokens == 3


def test_a_row_without_a_seed_gets_one_from_its_id_and_the_jobs():
    def seeds(*ids, seed=0):
        return [row.request.seed for row in read("\n".join(line(name, chat()) for name in ids), seed)]

    assert seeds("a", "b") == seeds("b", "a")[::-1]
    assert len({*seeds("a", "b"), *seeds("a", "b", seed=1)}) == 4


def test_a_line_over_the_limit_is_skipped_whole(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE_CHARACTERS", len(GOOD))
    rows = read("\n".join([GOOD, GOOD + "x", "y" * 3_000_000, GOOD]))
    assert [row.failure and row.failure.code for row in rows] == [None, "line_too_long", "line_too_long", None]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(gzip.compress(GOOD.encode())[:-12], "to its end"), (b"\x1f\x8b junk", "to its end"), (b"PAR1...", "Parquet")],
)
def test_a_file_that_cannot_be_read_is_refused(content, complaint):
    with pytest.raises(Refused, match=complaint):
        read(content)


def test_a_file_that_grows_between_two_passes_is_refused(tmp_path):
    (path := tmp_path / "batch").write_text(GOOD)
    with open_lines(LocalFile(path)) as file:
        file.digest()
        path.write_text(GOOD + "\n" + GOOD)
        with pytest.raises(Refused, match="changed while"):
            list(file.lines())


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_can_be_read_twice(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_text, args=[GOOD]).start()
    with open_lines(LocalFile(path)) as file:
        assert list(file.lines()) == list(file.lines()) == [(1, GOOD)]
