"""Whole jobs that embed: Batch rows, tables, `--reuse`, and several devices."""

import base64
import json
import os
import subprocess
import sys

import datasets
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import CreateEmbeddingResponse

from support.batches import bodies, chat, read_lines
from support.models.encoders import TEXTS, save_encoder, save_plain_encoder
from warmbatch.jobs.shards import read_shard
from warmbatch.storage.store.directory import DirectoryStore


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder") / "model"
    return folder, save_encoder(folder, later=["dense", "normalize"]).encode(TEXTS)


def table(path, texts):
    pq.write_table(pa.table({"text": texts}), path)
    return path


def embedding(number, **body):
    return json.dumps({"custom_id": str(number), "url": "/v1/embeddings", "body": body})


def test_batch_rows(run, output, saved):
    folder, theirs = saved
    rows = [
        embedding(0, input=TEXTS),
        embedding(1, input=TEXTS[1], encoding_format="base64"),
        embedding(2, input=TEXTS[1], dimensions=3),
        embedding(3, input=[0, 5, 2]),
        embedding(4, input=""),
        chat(),
    ]
    assert run(rows, model=folder).status == 3
    several, packed, short, ids, empty, text = bodies(output)
    assert np.allclose([each.embedding for each in CreateEmbeddingResponse(**several).data], theirs, atol=1e-5)
    assert np.allclose(np.frombuffer(base64.b64decode(packed["data"][0]["embedding"]), "<f4"), theirs[1], atol=1e-5)
    assert (len(short["data"][0]["embedding"]), ids["usage"]) == (3, {"prompt_tokens": 3, "total_tokens": 3})
    assert (empty["error"]["param"], "generates no text" in text["error"]["message"]) == ("input", True)


def test_an_unsupported_architecture_is_refused_with_the_supported_ones(run):
    refused = run([embedding(0, input="Hi")])
    assert (refused.status, "llama model" in refused.err, "bert, distilbert, gemma3_text" in refused.err) == (
        2,
        True,
        True,
    )
    assert run([chat(), embedding(0, input="Hi")]).stats["rows"]["failed"] == 1


def test_a_table_gets_fixed_size_vectors_whatever_failed(ask, saved, tmp_path):
    folder, theirs = saved
    texts = [None, "x" * 99, *TEXTS]
    done = ask(
        table(tmp_path / "in.parquet", texts), "--embed", "text", "--shard-rows", 2, to="o.parquet", model=folder
    )
    out = pq.read_table(path := str(tmp_path / "o.parquet"))
    assert (done.status, out.schema.field("embedding").type) == (3, pa.list_(pa.float32(), 20))
    assert np.allclose(out["embedding"].to_pylist()[2:], theirs, atol=1e-5)
    assert (out["embedding"].to_pylist()[:2], "--truncate" in out["error"][1].as_py()) == ([None, None], True)
    opened = (
        pd.read_parquet(path),
        duckdb.read_parquet(path).fetchall(),
        datasets.Dataset.from_parquet(path, cache_dir=tmp_path),
    )
    assert [len(each) for each in opened] == [len(texts)] * 3

    store = DirectoryStore(tmp_path / ".warmbatch")
    stored = [
        row.request.prompts[0] for at in range(5) for row in read_shard(store, done.stats["job"], at) if row.request
    ]
    assert stored == sorted(texts[1:], key=lambda text: (-len(text), text))

    ask(table(tmp_path / "in.parquet", ["", ""]), "--embed", "text", to="o.parquet", model=folder)
    assert pq.read_schema(path) == out.schema


def test_equal_texts_are_computed_once_and_a_cut_one_is_flagged(ask, saved, tmp_path):
    done = ask(
        table(tmp_path / "in.parquet", ["xy"] * 9 + ["x" * 99]), "--embed", "TEXT", "--truncate", "text", model=saved[0]
    )
    assert done.stats["tokens"] == {"prompt": 9 * 4 + 64, "prompt_computed": 4 + 64, "completion": 0}
    assert ([row["truncated"] for row in done.rows], done.stats["rows"]["truncated"]) == ([False] * 9 + [True], 1)


def test_reuse_embeds_only_new_or_changed_rows(ask, saved, tmp_path):
    folder, theirs = saved
    first = ask(table(tmp_path / "in.parquet", TEXTS[1:4]), "--embed", "text", model=folder)
    again = "--embed", "text", "--reuse", first.stats["job"], "--shard-rows", 2
    second = ask(table(tmp_path / "in.parquet", [TEXTS[3], "xyz", TEXTS[1]]), *again, model=folder)
    assert (second.stats["rows"]["reused"], second.stats["tokens"]["prompt_computed"]) == (2, 5)
    assert np.allclose([second.rows[at]["embedding"] for at in (0, 2)], theirs[[3, 1]], atol=1e-5)
    known = ask(table(tmp_path / "in.parquet", TEXTS[1:3]), *again, "--truncate", "text", model=folder)
    assert (known.status, known.stats["worker"], len(known.rows[0]["embedding"])) == (0, None, 20)
    assert ask(tmp_path / "in.parquet", *again, "--dimensions", 4, model=folder).stats["rows"]["reused"] == 0
    other = ask(tmp_path / "in.parquet", *again, model=save_plain_encoder(tmp_path / "other"))
    assert (other.status, "would not be comparable" in other.err) == (2, True)


def test_a_staged_model_keeps_its_modules(warmbatch, ask, saved, s3, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert warmbatch("stage", saved[0], f"{s3.url}/model").status == 0
    done = ask(table(tmp_path / "in.parquet", TEXTS), "--embed", "text", model=f"{s3.url}/model")
    assert np.allclose([row["embedding"] for row in done.rows], saved[1], atol=1e-5)


@pytest.mark.slow
def test_two_copies_each_split_over_two_devices(saved, tmp_path, output):
    """The machine may have fewer cores than that, so the processes are told of four."""
    (tmp_path / "sitecustomize.py").write_text("import os\nos.sched_getaffinity = lambda _: range(4)\n")
    source = table(tmp_path / "in.parquet", TEXTS)
    flags = "--embed", "text", "--dtype", "float32", "--max-num-seqs", "1", "--model", saved[0], "--threads", "1"
    layout = "--data-parallel", "2", "--pipeline-parallel", "2", "--layer-partition", "2,1"
    command = [sys.executable, "-m", "warmbatch", "run", source, "-o", output, *flags, *layout]
    paths = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert (done.returncode, "4 ranks" in done.stderr) == (0, True), done.stderr
    assert np.allclose([row["embedding"] for row in read_lines(output)], saved[1], atol=1e-5)


def test_a_layout_that_needs_more_devices_is_refused(ask, run, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    layout = "--data-parallel", 5000, "--pipeline-parallel", 2
    refused = ask(table(tmp_path / "in.parquet", TEXTS), "--embed", "text", *layout, model=saved[0])
    assert (refused.status, "needs 10000 devices, but this process sees" in refused.err) == (2, True)
    assert "is for embedding models" in run([chat()], "--pipeline-parallel", 2).err
