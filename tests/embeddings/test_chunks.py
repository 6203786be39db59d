"""`--chunk-tokens` loses no text, and every chunk reaches the model whole."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.models.encoders import LONGEST, save_encoder
from support.workers import worker_for
from warmbatch.formats.table import record_batches
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Chunking, Embedding, Encoding, Request
from warmbatch_worker.text.encoder.chunks import split_text

DOCUMENT = "\n\n".join(" ".join(f"The sky is {part}{line}." for line in range(9)) for part in "abc")
PIECES = ["the", "sky", "x" * 40, " ", " ", " " * 300, ". ", "\n", "\n\n", "🙂", "é", "天空", "<end>"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder") / "model"
    return folder, save_encoder(folder, prompts={"passage": "the sky: "})


@pytest.fixture(scope="module")
def worker(saved):
    return worker_for(saved[0])


def chunks_of(worker, text, tokens, overlap=0, **options):
    embedding = Embedding(chunking=Chunking(tokens, overlap), **options)
    return worker.processor.to_sequences(Request([text], 0, encoding=Encoding(True), embedding=embedding), 0.0)


def table(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=150), st.integers(14, 100), st.sampled_from([None, "passage"]))
def test_chunks_fit_and_hold_all_the_text(worker, pieces, tokens, prompt_name):
    text = "".join(["a", *pieces])
    chunks = chunks_of(worker, text, tokens, prompt_name=prompt_name)
    assert "".join("".join(chunk.text for chunk in chunks).split()) == "".join(text.split())
    for chunk in chunks:
        request = Request([chunk.text], 0, encoding=Encoding(True), embedding=Embedding(prompt_name=prompt_name))
        assert chunk.prompt == worker.processor.to_sequences(request, 0.0)[0].prompt
        assert len(chunk.prompt) <= min(tokens, LONGEST)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([" ", " ", " ", ". ", "\n", "\n\n"]), min_size=1, max_size=400), st.data())
def test_overlapping_chunks_move_on_and_skip_nothing(gaps, data):
    capacity = data.draw(st.integers(2, 12))
    overlap = data.draw(st.integers(1, capacity - 1))
    text = "".join(f"{number}{gap}" for number, gap in enumerate(gaps))
    reached = 0
    for chunk in split_text(text, count_tokens=lambda each: len(each.split()), capacity=capacity, overlap=overlap):
        words = [int(word) for word in chunk.replace(".", " ").split()]
        assert len(words) <= capacity
        if words:
            assert reached - overlap <= words[0] <= reached <= words[-1] + 1
            reached = words[-1] + 1
    assert reached == len(gaps)


def test_neighbours_overlap_by_what_was_asked():
    text = " ".join(map(str, range(500)))
    chunks = split_text(text, count_tokens=lambda each: len(each.split()), capacity=10, overlap=3)
    assert [chunk.split() for chunk in chunks] == [text.split()[start : start + 10] for start in range(0, 491, 7)]


def test_the_work_grows_no_faster_than_an_endless_paragraph():
    def characters_read(repeats):
        read = []
        list(
            split_text(
                "the sea " * repeats,
                count_tokens=lambda each: read.append(len(each)) or len(each),
                capacity=50,
                overlap=0,
            )
        )
        return sum(read)

    assert characters_read(4000) < 4.5 * characters_read(1000)


@pytest.mark.parametrize(
    ("text", "tokens", "overlap", "said"),
    [
        ("a", 2, 0, "room for 0 tokens"),
        ("a", 1000, 100, f"room for {LONGEST - 2} tokens"),
        ("a 🙂", 4, 0, "'🙂' alone has more tokens"),
        ("a " * 60_000, 4, 0, "made of at most 100,000"),
    ],
    ids=["no room", "overlap", "character", "huge"],
)
def test_what_cannot_be_split_fails_its_row(worker, text, tokens, overlap, said):
    with pytest.raises(BadRequest, match=said):
        chunks_of(worker, text, tokens, overlap)


def test_a_table_gets_a_row_for_each_chunk(ask, warmbatch, saved, tmp_path, monkeypatch):
    folder, model = saved
    path = table(tmp_path / "in.parquet", id=[1, 2, 3, 4], text=["short", DOCUMENT, None, "last"])
    flags = "--embed", "text", "--chunk-tokens", 40, "--chunk-overlap", 12, "--prompt-name", "passage"
    monkeypatch.setattr(record_batches, "BATCH_BYTES", 2 * len(DOCUMENT))
    done = ask(path, *flags, "--shard-rows", 2, to="o.parquet", model=folder)
    assert (done.status, done.stats["rows"]["total"]) == (3, 4)
    first, *middle, failed, last = rows = pq.read_table(tmp_path / "o.parquet").to_pylist()
    assert [(row["id"], row["chunk"], row["chunk_text"]) for row in (first, failed, last)] == [
        (1, 0, "short"),
        (3, None, None),
        (4, 0, "last"),
    ]
    assert [(row["id"], row["text"], row["chunk"]) for row in middle] == [
        (2, DOCUMENT, at) for at in range(len(middle))
    ]
    assert sum(len(row["chunk_text"]) for row in middle) > len(DOCUMENT)
    # The copies of the document count towards the size of what is written at once.
    assert pq.ParquetFile(tmp_path / "o.parquet").num_row_groups >= len(middle) / 3
    rows.remove(failed)
    texts = [row["chunk_text"] for row in rows]
    assert np.allclose([row["embedding"] for row in rows], model.encode(texts, prompt_name="passage"), atol=1e-4)
    assert [row["prompt_tokens"] for row in rows] == [len(model.tokenizer.encode(f"the sky: {text}")) for text in texts]
    planned = warmbatch("plan", path, *flags, "--model", folder, "--json")
    assert json.loads(planned.out)["tokens"]["prompt"] == sum(row["prompt_tokens"] for row in rows)


def test_chunks_are_reused_only_if_they_would_be_cut_alike(ask, saved, tmp_path):
    path = table(tmp_path / "in.parquet", text=["short", DOCUMENT])
    first = ask(path, "--embed", "text", "--chunk-tokens", 50, model=saved[0])
    again = "--embed", "text", "--reuse", first.stats["job"], "--chunk-tokens"
    same = ask(path, *again, 50, "--seed", 1, model=saved[0])
    assert (same.stats["rows"]["reused"], same.rows) == (2, first.rows)
    assert ask(path, *again, 40, model=saved[0]).stats["rows"]["reused"] == 0
    shorter = ask(path, *again, 50, "--max-model-len", 30, model=saved[0])
    assert (shorter.stats["rows"]["reused"], max(row["prompt_tokens"] for row in shorter.rows) <= 30) == (1, True)
