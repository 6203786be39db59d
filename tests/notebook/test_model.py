"""`warmbatch.Model`, on a real worker in its own process."""

import asyncio
import inspect
import io
import json
import os
import signal
from typing import Literal

import datasets
import duckdb
import pandas as pd
import PIL.Image
import polars as pl
import psutil
import pyarrow as pa
import pytest
from pydantic import BaseModel

from support.batches import answers, chat, line
from support.images import CAT, DOG
from support.models.encoders import save_encoder
from support.models.vision import save_vision_model
from warmbatch import Model, Refused
from warmbatch.notebook.observer import NotebookObserver

pytestmark = pytest.mark.slow

TEXTS = ["The sky is", "a user asks", "blue"]
ASK = {"prompt": "Say: {{ text }}", "max_tokens": 6}
ANSWER_COLUMNS = ["output", "finish_reason", "error", "prompt_tokens", "completion_tokens"]


@pytest.fixture(scope="module")
def model(model_folder):
    with Model(model_folder, dtype="float32") as model:
        yield model


@pytest.fixture(scope="module")
def expected(model):
    outputs = [row["output"] for row in model.run([{"text": text} for text in TEXTS], **ASK)]
    assert len(set(outputs)) == len(TEXTS)
    return outputs


def worker_processes():
    return {child for child in psutil.Process().children() if "warmbatch.local.workers.worker_main" in child.cmdline()}


def test_it_answers_as_the_command_does(model, ask, tmp_path):
    (table := tmp_path / "table.csv").write_text("text\n" + "\n".join(TEXTS))
    rows = ask(table, "--prompt", ASK["prompt"], "--max-tokens", 6, "--temperature", 1, "--seed", 5).rows
    assert model.run(table, temperature=1.0, seed=5, **ASK).to_pylist() == rows
    assert model.statistics.rows.succeeded == 3


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(10, 13),
        pd.Index(["b", "a", "b"], name="key"),
        pd.MultiIndex.from_tuples([("x", 2), ("x", 1), ("y", 1)]),
        pd.date_range("2026-01-01", periods=3, tz="Europe/Oslo"),
    ],
)
@pytest.mark.filterwarnings("ignore:The DataFrame has column names of mixed type")
def test_a_pandas_frame_keeps_its_index_and_types(model, expected, index):
    columns = {"text": TEXTS, "kind": pd.Categorical(["b", "a", "b"]), "count": pd.array([1, None, 3], "Int8"), 7: 0.5}
    frame = pd.DataFrame(columns, index=index)
    result = model.run(frame, **ASK)
    assert list(result.columns) == [*columns, *ANSWER_COLUMNS]
    pd.testing.assert_frame_equal(result[list(columns)], frame, check_freq=False)
    assert result["output"].tolist() == expected
    part = model.run(frame, offset=1, limit=1, **ASK)
    assert (list(part.index), part["output"].tolist()) == ([index[1]], [expected[1]])


def test_each_kind_of_table_comes_back_as_that_kind(model, expected):
    polars = pl.DataFrame({"text": TEXTS, "kind": pl.Series(["b", "a", "b"], dtype=pl.Enum(["a", "b"]))})
    result = model.run(polars, **ASK)
    assert result.select(polars.columns).schema == polars.schema and result["output"].to_list() == expected
    arrow = model.run(pa.table({"text": pa.array(TEXTS).dictionary_encode()}), **ASK)
    assert pa.types.is_dictionary(arrow["text"].type) and arrow["output"].to_pylist() == expected
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 0]}, features).select([2, 0])
    result = model.run(dataset, **ASK)
    assert (list(result["output"]), result.features["label"].names) == ([expected[2], expected[0]], ["no", "yes"])
    dicts = model.run(({"text": text, "pair": (1, 2)} for text in TEXTS), **ASK)
    assert [(row["pair"], row["output"]) for row in dicts] == [((1, 2), each) for each in expected]
    assert model.run(duckdb.sql(f"select unnest({TEXTS}) as text"), **ASK)["output"].to_pylist() == expected


def test_a_column_that_is_taken_stays_and_a_failed_row_is_mentioned(model, expected, caplog):
    frame = pd.DataFrame({"text": [TEXTS[0], "long " * 999], "output": ["mine", "too"]})
    result = model.run(frame, **ASK)
    assert (result["output"].tolist(), result.iloc[0, 2]) == (["mine", "too"], expected[0])
    assert "context" in result["error"][1] and "1 of 2 rows failed" in caplog.text


def test_a_pydantic_class_is_a_schema(model):
    class Place(BaseModel):
        is_far: bool

    class Ticket(BaseModel):
        topic: Literal["pay", "bug"]
        place: Place

    (row,) = model.run([{"text": "a"}], prompt="{{ text }}", json_schema=Ticket, max_tokens=80)
    assert Ticket(topic=row["topic"], place=row["place"]) == Ticket.model_validate_json(row["output"])


def test_batch_rows_give_the_lines_of_the_command(model, run, output, tmp_path):
    bodies = [chat(text, model="another") for text in TEXTS]
    run(bodies)
    lines = model.run([json.loads(line(f"row-{at}", body)) for at, body in enumerate(bodies)])
    (tmp_path / "ours.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert answers(tmp_path / "ours.jsonl") == answers(output)


def test_an_interrupt_leaves_it_warm_and_the_same_call_resumes(model, tmp_path, monkeypatch):
    def interrupt_once(_, job):
        if job.counters.rows and not job.is_stopped:
            signal.raise_signal(signal.SIGINT)

    rows = [{"text": str(number)} for number in range(3000)]
    options = ASK | {"output": tmp_path / "out.csv", "shard_rows": 50, "max_tokens": 2}
    processes = worker_processes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(NotebookObserver, "on_update", interrupt_once)
        model.run(rows, **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    result = model.run(rows, **options)
    assert model.statistics.rows.reused and worker_processes() == processes
    assert [row["text"] for row in result] == pd.read_csv(tmp_path / "out.csv", dtype=str)["text"].tolist()
    assert not any(row["error"] for row in result)


def test_it_works_beside_an_event_loop_and_from_its_threads(model, expected):
    async def ask_all():
        here = model.run([{"text": TEXTS[0], "from": "loop"}], **ASK)
        others = await asyncio.gather(*(asyncio.to_thread(model.run, [{"text": text}], **ASK) for text in TEXTS[1:]))
        return [rows[0]["output"] for rows in (here, *others)]

    assert asyncio.run(ask_all()) == expected


def test_a_second_model_embeds_chunks_and_closing_it_ends_its_process(model, expected, tmp_path):
    before = worker_processes()
    save_encoder(tmp_path)
    with Model(tmp_path, dtype="float32") as encoder:
        frame = pd.DataFrame({"text": ["the sky " * 20, "", "blue"]}, index=["long", "empty", "short"])
        chunks = encoder.run(frame, embed="text", chunk_tokens=16)
        assert model.run([{"text": TEXTS[2], "beside": True}], **ASK)[0]["output"] == expected[2]
        (process,) = worker_processes() - before
        folder = encoder._folder
    assert list(chunks.index) == ["long"] * (len(chunks) - 2) + ["empty", "short"] and len(chunks) > 3
    assert chunks.loc["short", "chunk_text"] == "blue" and pd.notna(chunks.loc["empty", "error"])
    assert not process.is_running() and not folder.exists()
    with pytest.raises(Refused, match="closed"):
        encoder.run(frame, embed="text")


def test_a_datasets_images_are_answered_and_a_killed_worker_starts_again(tmp_path):
    save_vision_model(tmp_path, "idefics3")
    pictures = [PIL.Image.open(io.BytesIO(data)) for data in (CAT, DOG)]
    before = worker_processes()
    with Model(tmp_path, dtype="float32") as model:
        (process,) = worker_processes() - before
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        options = {"image": "picture", "prompt": "What?", "max_tokens": 5}
        result = model.run(datasets.Dataset.from_dict({"picture": pictures}), **options)
        of_bytes = model.run(pa.table({"picture": [CAT, DOG]}), **options)
    assert list(result["output"]) == of_bytes["output"].to_pylist() and result[0]["picture"].size == (50, 30)


def test_mistakes_are_refused_in_pythons_words(model, model_folder):
    refusals = {
        "did you mean `dtype`": lambda: Model(model_folder, dtyp="float32"),
        "give it to `run`": lambda: Model(model_folder, max_tokens=5),
        "`max_num_seqs` should": lambda: Model(model_folder, max_num_seqs="many"),
        "`max_model_len` is 99,999": lambda: Model(model_folder, max_model_len=99_999),
        "leave out `model`": lambda: model.run([{"text": "a"}], model="another", **ASK),
        "`priority`": lambda: model.run([{"text": "a"}], priority=1, **ASK),
        "did you mean 'text'": lambda: model.run([{"text": "a"}], prompt="{{ txet }}"),
        "give a path, dicts": lambda: model.run(5, **ASK),
        "give a dict for each row": lambda: model.run(TEXTS, **ASK),
        "`to_frame": lambda: model.run(pd.Series(TEXTS), **ASK),
        "is a table.*add `prompt`": lambda: model.run(pd.DataFrame({"text": TEXTS}), max_tokens=3),
    }
    processes = worker_processes()
    for said, call in refusals.items():
        with pytest.raises(Refused, match=said):
            call()
    assert worker_processes() == processes


def test_editors_see_the_keywords():
    assert {"dtype", "tensor_parallel"} <= inspect.signature(Model).parameters.keys()
    assert {"prompt", "json_schema", "output"} <= inspect.signature(Model.run).parameters.keys()


def test_samples_repeat_their_rows_index(model):
    frame = pd.DataFrame({"text": TEXTS}, index=["x", "y", "z"])
    sampled = model.run(frame, n=2, temperature=1.0, offset=1, output_column="reply", **ASK)
    assert list(zip(sampled.index, sampled["sample"], strict=True)) == [("y", 0), ("y", 1), ("z", 0), ("z", 1)]
    assert sampled["reply"].nunique() == 4


def test_a_failed_row_changes_no_type_of_a_frame(model):
    frame = pd.DataFrame({"text": ["a", None]})
    frame.attrs = {"source": "here"}
    answered = model.run(frame, **ASK)
    assert (str(answered["prompt_tokens"].dtype), answered.attrs) == ("Int64", frame.attrs)


def test_a_datasets_format_is_kept_and_its_transform_is_refused(model):
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    assert model.run(dataset.with_format("pandas"), **ASK).format["type"] == "pandas"
    with pytest.raises(Refused, match="apply it with `map`"):
        model.run(dataset.with_transform(lambda batch: batch), **ASK)


def test_rows_that_were_tried_are_not_computed_again_for_an_output(model, tmp_path):
    rows = [{"text": f"tried {number}"} for number in range(3)]
    model.run(rows[:2], **ASK)
    model.run(rows, output=tmp_path / "out.parquet", **ASK)
    assert model.statistics.rows.reused == 2
