"""The steps that rerank, classify, and embed templates and chunks, on tiny real models."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sentence_transformers import CrossEncoder
from transformers import pipeline

from support.models.encoders import TEXTS, save_classifier, save_encoder

LONG = "xyz" * 40


@pytest.fixture
def run_steps(warmbatch, tmp_path):
    def call(rows, *steps):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({"name": "t", "source": "in.jsonl", "steps": steps}))
        outcome = warmbatch("recipe", "run", recipe, "-o", tmp_path / "out", "--dtype", "float32")
        outcome.rows = pq.read_table(tmp_path / "out" / "data").to_pylist() if outcome.status == 0 else None
        return outcome

    return call


def test_scores_and_labels_become_columns_that_a_filter_reads(run_steps, tmp_path):
    reranker = str(save_classifier(tmp_path / "reranker"))
    classifier = str(save_classifier(tmp_path / "classifier", "distilbert", labels=("no", "yes")))
    texts = [*TEXTS[:4], LONG]
    ranked = pipeline("text-classification", classifier, device="cpu")(texts, top_k=None, truncation=True)
    theirs = {text: {each["label"]: each["score"] for each in row} for text, row in zip(texts, ranked, strict=True)}
    lowest = min(texts[:4], key=lambda text: theirs[text]["yes"])
    threshold = theirs[lowest]["yes"] + 1e-4
    done = run_steps(
        [{"topic": "sky", "page": {"text": text}} for text in texts],
        {"rerank": {"query": "the {{ topic }}", "document": "page.text", "model": reranker, "truncate": True}},
        {"classify": {"column": "page.text", "model": classifier, "truncate": True}},
        {"filter": f"probabilities.yes > {threshold} or page.text == '{LONG}'"},
    )
    kept = [text for text in texts if text != lowest]
    assert [row["page"]["text"] for row in done.rows] == kept
    scores = CrossEncoder(reranker, device="cpu").predict([("the sky", text) for text in kept])
    for row, text, score in zip(done.rows, kept, scores, strict=True):
        assert row["score"] == pytest.approx(score, abs=1e-4)
        assert row["probabilities"] == pytest.approx(theirs[text], abs=1e-4)
        assert row["label"] == max(theirs[text], key=theirs[text].get)
    assert "`score`, `label` are model-labelled" in (tmp_path / "out" / "README.md").read_text()


def test_chunks_of_a_template_become_rows_that_dedupe_compares(run_steps, tmp_path):
    model = save_encoder(tmp_path / "m")
    embed = {"column": "{{ a }}\n\n{{ b }}", "model": str(tmp_path / "m")}
    dedupe = {"dedupe": {"column": "embedding", "method": "embedding", "threshold": 0.9999}}
    rows = [{"a": "xyzxyzxyz", "b": "qqqqqqqq"}, {"a": "zxzxzxzx", "b": "qqqqqqqq"}]
    done = run_steps(rows, {"embed": embed | {"chunk_tokens": 12}}, dedupe)
    chunks = [(0, "xyzxyzxyz"), (1, "qqqqqqqq"), (0, "zxzxzxzx")]
    assert [(row["chunk"], row["chunk_text"]) for row in done.rows] == chunks
    assert np.allclose([row["embedding"] for row in done.rows], model.encode([text for _, text in chunks]), atol=1e-4)
    for steps, said in [
        ([{"embed": embed}, dedupe], "the embedding of a template"),
        ([{"embed": embed | {"chunk_overlap": 2}}], "`chunk_overlap` needs `chunk_tokens`"),
        ([{"embed": embed | {"chunk_tokens": 9, "truncate": True}}], "cannot be combined"),
        ([{"rerank": {"query": "a", "document": "c", "model": "m"}}], "`document` needs the column 'c'"),
    ]:
        refused = run_steps(rows, *steps)
        assert (refused.status, said in refused.err) == (2, True), refused.err
