"""`run` and `plan` on tables, with the real engine."""

import csv
import json
from datetime import date
from decimal import Decimal

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.batches import bodies, chat, completion, read_lines, write_batch
from support.models.decoders import CONTEXT, TEMPLATE, byte_level_tokenizer, save_model
from warmbatch.formats.table import record_batches
from warmbatch.formats.table.values.json_types import (
    arrow_type,
    common_type,
    conform,
    json_type_of,
    json_type_of_schema,
)
from warmbatch.jobs.results import outputs

ASKING = "--prompt", "Say {{ text }}", "--max-tokens", 4
ADDED = ["output", "finish_reason", "error", "prompt_tokens", "completion_tokens"]


@pytest.fixture
def jsonl(tmp_path):
    def write(rows):
        (path := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def texts(count):
    return [{"text": f"row {at * 7 % count}"} for at in range(count)]


def test_a_table_gets_the_answers_that_batch_rows_get(ask, run, output, jsonl):
    done = ask(jsonl(texts(9)), "--prompt", "Say {{ text }}", "--system", "Be brief.", "--shard-rows", 2)
    assert (done.status, list(done.rows[0]), done.stats["table"]) == (
        0,
        ["text", *ADDED],
        {"max_tokens": 512, "temperature": 0},
    )
    assert "up to 512 tokens (--max-tokens), at temperature 0" in done.err
    talks = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Say {r['text']}"}] for r in texts(9)
    ]
    run([chat(messages=messages, max_tokens=None) for messages in talks])
    expected = [body["choices"][0]["message"]["content"] for body in bodies(output)]
    assert [row["output"] for row in done.rows] == expected
    spoken = ask(jsonl([{"talk": talks[0]}, {"talk": json.dumps(talks[1])}, {"talk": "Hi"}]), "--messages", "talk")
    assert [row["output"] for row in spoken.rows] == [*expected[:2], None]
    assert spoken.rows[2]["error"].startswith("Row 3: `talk` must be a list of chat messages")


def test_a_model_without_a_chat_template_gets_the_text(ask, run, output, jsonl, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = None
    plain, raw = (
        ask(jsonl(texts(1)), *ASKING, model=save_model(tmp_path / "m", tokenizer)),
        ask(jsonl(texts(1)), *ASKING, "--raw"),
    )
    run([completion("Say row 0", max_tokens=4)])
    assert plain.rows[0]["output"] == raw.rows[0]["output"] == bodies(output)[0]["choices"][0]["text"]


def test_parquet_columns_come_back_untouched_in_every_format(ask, tmp_path):
    columns = {
        "text": pa.array(["a", None]).dictionary_encode(),
        "big": pa.array([2**63 + 1, None], pa.uint64()),
        "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Oslo")),
        "day": [date(2024, 2, 29), None],
        "price": [Decimal("1.10"), None],
        "blob": [b"\xff", None],
        "nested": pa.array(
            [{"at": [1], "n": 0.5}, None], pa.struct({"at": pa.list_(pa.timestamp("ns")), "n": pa.float32()})
        ),
        "Output": ["mine", "mine"],
    }
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    done = ask(source, *ASKING, to="out.parquet")
    out = pq.read_table(tmp_path / "out.parquet")
    assert (done.status, out.column_names[len(columns) :]) == (3, ["answer_output", *ADDED[1:]])
    assert (out.select(list(columns)) == pq.read_table(source), "the answer's is 'answer_output'" in done.err) == (
        True,
        True,
    )
    assert out["error"][1].as_py().startswith("Row 2: `text` has no value")
    first = ask(source, *ASKING).rows[0]
    expected = ["a", 2**63 + 1, "2023-11-14T23:13:20.123456789+01:00", "2024-02-29", "1.10", "/w=="]
    assert (list(first.values())[:6], first["nested"]["n"]) == (expected, 0.5)


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.tsv", "o.jsonl", "o.jsonl.gz", "parts/", "parts.csv/"])
def test_one_schema_whatever_failed_and_it_opens_everywhere(ask, jsonl, tmp_path, monkeypatch, name):
    monkeypatch.setattr(outputs, "PART_ROWS", 2)
    monkeypatch.setattr(record_batches, "BATCH_ROWS", 2)
    rows = [{"n": 1}, {"n": 2}, {"text": "a", "n": 2.5}, {"text": "b\nc", "n": 3}, {"text": "d", "n": 4, "late": "x"}]
    assert ask(jsonl(rows), *ASKING, "--shard-rows", 2, "--regex", "[ab]{4}", to=name).status == 3
    kind = next((kind for kind in ("csv", "tsv", "json") if kind in name), "parquet")
    files = sorted(map(str, (tmp_path / name).glob("part-*"))) if name.endswith("/") else [str(tmp_path / name)]
    tabs = {"sep": "\t"} if kind == "tsv" else {}
    read = {"parquet": pd.read_parquet, "json": lambda path: pd.read_json(path, lines=True)}.get(kind, pd.read_csv)
    frames = [
        pd.concat(read(path, **tabs) for path in files),
        duckdb.sql(f"select * from read_{kind.replace('tsv', 'csv')}(?)", params=[files]).df(),
    ]
    if name != "parts.csv/":  # CSV has no types, and datasets guesses them from the first part.
        loaded = datasets.load_dataset(
            kind.replace("tsv", "csv"), data_files=files, cache_dir=str(tmp_path / "c"), **tabs
        )
        frames.append(loaded["train"].to_pandas())
    assert len(files) == (3 if name.endswith("/") else 1)
    for frame in frames:
        assert list(frame.columns) == ["n", "text", "late", *ADDED]
        assert (list(frame["n"]), list(frame["error"].isna())) == ([1, 2, 2.5, 3, 4], [False] * 2 + [True] * 3)


def test_jsonl_cells_that_no_type_holds_stay_exact(ask, jsonl, tmp_path):
    rows = [{"text": "a", "x": 1, "huge": 10**30, "empty": {}}, {"text": "b", "x": "1", "huge": 1.0, "empty": {}}]
    assert [list(row.values())[:4] for row in ask(jsonl(rows), *ASKING).rows] == [list(row.values()) for row in rows]
    ask(jsonl(rows), *ASKING, to="out.parquet")
    kept = pq.read_table(tmp_path / "out.parquet", columns=["x", "huge", "empty"]).to_pydict()
    assert kept == {"x": ["1", '"1"'], "huge": [str(10**30), "1.0"], "empty": ["{}", "{}"]}


def test_gaps_long_numbers_and_cells_that_python_cannot_hold(ask, tmp_path, output):
    (source := tmp_path / "in.jsonl").write_text(
        '{"text": "a", "note": "hi", "x": 12345678901234567.89}\n{"text": "b", "note": NaN}'
    )
    ask(source, *ASKING)
    ask(source, *ASKING, to="o.parquet")
    assert (
        "12345678901234567.89" in output.read_text(),
        pq.read_table(tmp_path / "o.parquet")["note"].to_pylist(),
    ) == (True, ["hi", None])
    columns = {
        "text": pa.array([b"b\xff", b"c", b"a"]).view(pa.string()),
        "far": pa.array([[10**7]] * 3, pa.list_(pa.date32())),
        "view": pa.array("xyz", pa.string_view()),
    }
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    rows = ask(source, *ASKING).rows
    assert [(row["text"], row["view"]) for row in rows] == [("b\\xff", "x"), ("c", "y"), ("a", "z")]
    assert [row["error"] for row in rows] == [
        "Row 1: `text` has bytes that are not UTF-8; correct the cell.",
        None,
        None,
    ]
    assert rows[0]["far"] == ["29349-01-26"]


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.just("s"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(max_examples=300)
@given(values, values)
def test_any_value_can_be_written_in_any_shape_and_is_whole_in_its_own(one, other):
    for shape in (json_type_of(one), common_type(json_type_of(one), json_type_of(other))):
        pa.array([conform(other, shape)], arrow_type(shape))
    assert conform(other, shape) is not None or json_type_of(other) == "null"


def test_definitions_that_all_name_each_other_have_a_shape():
    fields = {str(at): {"$ref": f"#/$defs/{at}"} for at in range(30)}
    schema = {"properties": fields, "$defs": {name: {"properties": fields} for name in fields}}
    assert list(json_type_of_schema(schema)) == list(fields)


def test_no_cell_becomes_a_formula_unless_the_guard_is_off(ask, jsonl, tmp_path):
    cells = ["=1+1", "+cmd", "-x", "@SUM(A1)", "\tx", " =1", "-5.5", "a=b"]
    source, flags = jsonl([{"text": cell, "=head": -1} for cell in cells]), (*ASKING, "--choice", "=2")

    def read(*more):
        ask(source, *flags, *more, to="out.csv")
        with (tmp_path / "out.csv").open(newline="") as file:
            return [row[:3] for row in csv.reader(file)]

    guarded = [f"'{cell}" for cell in cells[:-2]] + cells[-2:]
    assert read() == [["text", "'=head", "output"], *([cell, "-1", "'=2"] for cell in guarded)]
    assert read("--no-formula-guard") == [["text", "=head", "output"], *([cell, "-1", "=2"] for cell in cells)]
    assert [row["text"] for row in ask(source, *flags).rows] == cells


def test_schema_answers_become_typed_columns_and_cut_off_ones_do_not(ask, jsonl, tmp_path):
    fields = {
        "text": {"enum": ["a", "b"]},
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "minItems": 1, "maxItems": 1},
        "note": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    }
    tag = {"type": "object", "properties": {"w": {"enum": [0.5, 1]}}, "required": ["w"]}
    (schema := tmp_path / "s.json").write_text(
        json.dumps({"type": "object", "properties": fields, "required": [*fields], "$defs": {"tag": tag}})
    )
    flags = "--prompt", "{{ text }}", "--json-schema", schema
    assert ask(jsonl(texts(3)), *flags, "--max-tokens", 9, to="o.parquet").stats["rows"]["cut_off"] == 3
    cut = pq.read_table(tmp_path / "o.parquet")
    assert ask(jsonl(texts(3)), *flags, "--max-tokens", 99, "--retry", "length", to="o.parquet").status == 0
    out = pq.read_table(tmp_path / "o.parquet")
    types = [pa.string(), pa.int64(), pa.list_(pa.struct({"w": pa.float64()})), pa.bool_()]
    assert (out.column_names[6:], out.schema.types[6:]) == (["answer_text", "score", "tags", "note"], types)
    assert (cut.schema, cut["score"].null_count, cut["output"].null_count) == (out.schema, 3, 0)
    for row in out.to_pylist():
        assert list(json.loads(row["output"]).values()) == list(row.values())[6:]


def test_reasoning_has_a_column_of_its_own(ask, jsonl, tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE + "<think>"
    model, flags = (
        save_model(tmp_path / "m", tokenizer, vocab_size=len(tokenizer)),
        ("--prompt", "{{ text }}", "--choice", "y"),
    )
    (thought,) = ask(jsonl(texts(1)), *flags, "--thinking-budget", 5, model=model).rows
    (direct,) = ask(jsonl(texts(1)), *flags, "--no-thinking", model=model).rows
    assert (thought["output"], bool(thought["reasoning"]), direct["output"], direct["reasoning"]) == (
        "y",
        True,
        "y",
        None,
    )


def test_truncate_shortens_only_that_cell_and_flags_the_row(ask, jsonl, tmp_path):
    rows = [{"Text": "x" * 900, "end": "?"}, {"Text": "short", "end": "?"}, {"Text": "short", "end": "y" * 900}]
    flags = "--prompt", "A {{ text | upper }} {{ end }}", "--max-tokens", 6
    assert "--truncate" in ask(jsonl(rows), *flags).rows[0]["error"]
    cut, whole, hopeless = ask(jsonl(rows), *flags, "--truncate", "Text").rows
    assert (cut["Text"], cut["truncated"], cut["prompt_tokens"], whole["truncated"]) == (
        "x" * 900,
        True,
        CONTEXT - 6,
        False,
    )
    assert "context holds" in hopeless["error"]
    split = ask(
        jsonl([{"text": "x" * 900 + "|y"}]), "--prompt", "{{ text.split('|')[1] }}{{ text }}", "--truncate", "text"
    )
    assert (split.status, "context holds" in split.rows[0]["error"]) == (3, True)
    kept = cut["prompt_tokens"] - ask(jsonl([{"text": "x", "end": "?"}]), *flags).rows[0]["prompt_tokens"] + 1
    assert ask(jsonl([{"text": "x" * kept, "end": "?"}]), *flags).rows[0]["output"] == cut["output"]


def test_a_rerun_resumes_only_the_same_question_and_ids_seed_rows(ask, jsonl):
    rows, flags = [{"id": at, "text": "same"} for at in range(4)], (*ASKING, "--temperature", 1, "--id-column", "id")
    first = ask(jsonl(rows), *flags)
    assert (len({row["output"] for row in first.rows}), ask(jsonl(rows), *flags).stats["rows"]["reused"]) == (4, 4)
    for change in (["--system", "x"], ["--top-k", 3], ["--prompt", "{{ text }}"]):
        assert ask(jsonl(rows), *flags, *change).stats["rows"]["reused"] == 0
    assert ask(jsonl(rows), *flags, "--limit", 2).rows == first.rows[:2]
    assert ask(jsonl(rows[::-1]), *flags).rows == first.rows[::-1]
    assert "'0' is in row 1 and again in row 5" in ask(jsonl(rows * 2), *flags).err


def test_a_folder_of_parts_replaces_only_parts(ask, jsonl, tmp_path, monkeypatch, s3):
    monkeypatch.setattr(outputs, "PART_ROWS", 2)
    monkeypatch.setattr(record_batches, "BATCH_ROWS", 2)
    for place in (f"{s3.url}/parts/", "parts/"):
        assert [ask(jsonl(texts(count)), *ASKING, to=place).status for count in (5, 3)] == [0, 0]
        again = ask(
            place.rstrip("/") if "://" in place else tmp_path / place, "--prompt", "{{ output }}", "--max-tokens", 1
        )
        assert [row["text"] for row in again.rows] == [row["text"] for row in texts(3)]
    assert s3.content("parts/_SUCCESS") == b""
    (tmp_path / "parts/mine.txt").touch()
    assert "holds mine.txt" in ask(jsonl(texts(3)), *ASKING, to="parts/").err
    assert "inside the folder" in ask(tmp_path / "parts", *ASKING, to="parts/out.csv").err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "If it is a table, add --prompt"),
        (["--temperature", 1], "--temperature is for tables"),
        ([*ASKING, "--embed", "text"], "--prompt and --embed cannot"),
        (["--embed", "text", "--top-p", 0.5], "--top-p does not apply to --embed"),
        ([*ASKING, "--top-p", 0.5], "no effect at temperature 0"),
        ([*ASKING, "--temperature", 9], "less than or equal to 2"),
        ([*ASKING, "--truncate", "txt"], "did you mean 'text'"),
        ([*ASKING, "--truncate", "other"], "which the model does not read"),
        ([*ASKING, "--json-schema", '{"not": {"type": "string"}}'], "--json-schema is not valid"),
        ([*ASKING, "--json-schema", '{"name": "n", "schema": {}}'], "only what is under its `schema`"),
        ([*ASKING, "--json-schema", '{"type": "object", "propertes": {}}'], "did you mean `properties`"),
        ([*ASKING, "--json-schema", "{"], "Cannot read --json-schema"),
        ([*ASKING, "--regex", "a", "--stop", "a"], "breaks its constraint"),
        ([*ASKING, "--prompt-file", "x"], "--prompt and --prompt-file cannot"),
        ([*ASKING, "--encoding", "rot13"], "should name a text encoding"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_model_loads(ask, jsonl, flags, said):
    refused = ask(jsonl([{"text": "a", "other": "b"}]), *flags)
    assert (refused.status, said in refused.err.splitlines()[-1], "Loading" in refused.err) == (2, True, False), (
        refused.err
    )


def test_a_token_budget_stops_cleanly_and_a_larger_one_resumes(ask, jsonl):
    flags = *ASKING, "--ignore-eos", "--max-num-seqs", 1
    stopped = ask(jsonl(texts(9)), *flags, "--token-budget", 50)
    used = [row["prompt_tokens"] + row["completion_tokens"] for row in stopped.rows if row["output"] is not None]
    assert (stopped.status, len(stopped.rows), 50 <= sum(used) < 50 + max(used)) == (1, 9, True)
    assert sum("token budget" in (row["error"] or "") for row in stopped.rows) == 9 - len(used)
    assert ask(jsonl(texts(9)), *flags, "--token-budget", 50).stats["worker"] is None
    whole = ask(jsonl(texts(9)), *flags, "--token-budget", 10**6)
    assert (whole.status, whole.stats["rows"]["reused"]) == (0, len(used))


@pytest.mark.parametrize("engine", ["planned", "padded"])
def test_plan_counts_what_the_job_then_does_without_weights(
    warmbatch, run, output, model_folder, tmp_path, monkeypatch, engine
):
    rows = [chat("Shared start " * 9 + str(at % 4), n=1 + at % 2, ignore_eos=True) for at in range(8)]
    rows += [chat("long " * 999), "{"]
    flags = write_batch(tmp_path / "batch.jsonl", rows), "--model", model_folder, "--engine", engine, "-o", output
    with monkeypatch.context() as patch:
        patch.setattr("transformers.PreTrainedModel.from_pretrained", None)
        before, shown = json.loads(warmbatch("plan", *flags, "--json").out), warmbatch("plan", *flags).out
    assert (before["time"], "has no history" in shown, (tmp_path / ".warmbatch").exists()) == (None, True, False)
    assert before["prompts"][0]["text"].startswith("<s>user: Shared start")
    stats = run(rows, "--engine", engine).stats
    assert (before["rows"]["total"], before["rows"]["failed"], before["failures"]) == (10, 2, stats["failures"])
    assert list(before["tokens"].values())[:3] == list(stats["tokens"].values())
    assert (before["prefix_saving"] > 0.8) if engine == "planned" else (before["prefix_saving"] == 0.5)
    after = json.loads(warmbatch("plan", *flags, "--json").out)["time"]
    assert (after["jobs"], after["seconds"]) == (1, pytest.approx(stats["seconds"]["run"], abs=0.06))
    assert json.loads(warmbatch("plan", *flags, "--json", "--limit", 3).out)["rows"]["total"] == 3
    assert (run(rows, "--limit", 3).status, len(read_lines(output))) == (0, 3)
