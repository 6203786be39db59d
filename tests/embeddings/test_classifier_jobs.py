"""Whole jobs that rerank, classify or embed a template: tables, Batch rows and `plan`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer, pipeline

from support.batches import bodies, chat
from support.models.encoders import LONGEST, TEXTS, save_classifier, save_encoder

QUERY = "is the sky blue"
LONG = "xyz" * 40


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("cross-encoder"))
    return folder, CrossEncoder(str(folder), device="cpu").predict


def table(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def row(number, url, **body):
    return json.dumps({"custom_id": str(number), "method": "POST", "url": url, "body": body})


def test_a_table_is_reranked(ask, warmbatch, reranker, tmp_path):
    folder, predict = reranker
    path = table(tmp_path / "in.parquet", Query=[QUERY] * (len(TEXTS) + 2), doc=[None, LONG, *TEXTS])
    done = ask(path, "--rerank", "query", "doc", "--shard-rows", 3, model=folder)
    empty, long, *rest = done.rows
    assert (done.status, list(empty)) == (3, ["Query", "doc", "score", "error", "prompt_tokens", "completion_tokens"])
    assert [each["score"] for each in rest] == pytest.approx(predict([(QUERY, text) for text in TEXTS]), abs=1e-4)
    assert (empty["score"], empty["error"]) == (None, "Row 1: `doc` holds no text to rerank; fill it in.")
    assert (long["score"], "--truncate" in long["error"]) == (None, True)

    plan = json.loads(warmbatch("plan", path, "--rerank", "query", "doc", "--model", folder, "--json").out)
    assert (plan["rows"]["failed"], plan["tokens"]["prompt"]) == (2, done.stats["tokens"]["prompt"])

    cut = ask(path, "--rerank", "query", "doc", "--truncate", "doc", "--reuse", done.stats["job"], model=folder)
    assert (cut.stats["rows"]["reused"], cut.rows[1]["truncated"]) == (len(TEXTS), True)
    assert cut.rows[1]["score"] == pytest.approx(predict((QUERY, LONG)), abs=1e-4)


def test_only_the_named_text_of_a_pair_is_cut(ask, reranker, tmp_path):
    folder, predict = reranker
    path = table(tmp_path / "in.parquet", q=[LONG[:50]], d=[LONG[:40]])
    room = LONGEST - 3
    for name, pair in [("Q", (LONG[: room - 40], LONG[:40])), ("d", (LONG[:50], LONG[: room - 50]))]:
        (answer,) = ask(path, "--rerank", "q", "d", "--truncate", name, model=folder).rows
        assert answer["score"] == pytest.approx(predict(pair), abs=1e-4)


def test_a_templates_own_control_token_counts_and_a_cells_does_not(ask, reranker, tmp_path):
    folder, predict = reranker
    mark = AutoTokenizer.from_pretrained(folder).eos_token
    path = table(tmp_path / "in.parquet", a=["sky", f"sky{mark}blue"], b=["blue", ""], year=[7, 8])
    template = "{{ a }}" + mark + "{{ b }}"
    joined = f"sky{mark}blue"
    own, _ = ask(path, "--rerank", template, template, model=folder).rows
    assert own["score"] == pytest.approx(predict((joined, joined)), abs=1e-4)
    number, in_cell = ask(path, "--rerank", "year", "{{ a }}.", model=folder).rows
    assert number["score"] == pytest.approx(predict(("7", "sky.")), abs=1e-4)
    assert in_cell["prompt_tokens"] > number["prompt_tokens"] + len("blue") + 1

    model = save_encoder(folder := tmp_path / "m")
    own, _ = ask(path, "--embed", template, model=folder).rows
    assert np.allclose(own["embedding"], model.encode(joined), atol=1e-4)
    assert (
        "only one of the chunks" in ask(path, "--embed", template, "--chunk-tokens", 9, model=folder).rows[0]["error"]
    )


def test_a_config_file_gives_a_pair_as_a_list(ask, reranker, tmp_path):
    folder, predict = reranker
    path = table(tmp_path / "in.parquet", q=["a"], title=["The sky"], d=["is blue"])
    (config := tmp_path / "c.yaml").write_text("rerank: [q, '{{ title }} {{ d }}']")
    (answer,) = ask(path, "--config", config, model=folder).rows
    assert answer["score"] == pytest.approx(predict(("a", "The sky is blue")), abs=1e-4)
    config.write_text("rerank: q")
    refused = ask(path, "--config", config, model=folder)
    assert (refused.status, "rerank" in refused.err) == (2, True)


def test_a_table_is_classified_with_a_struct_of_labels_whatever_failed(ask, tmp_path):
    folder = save_classifier(tmp_path / "m", "distilbert", labels=("no", "yes, sure"))
    path = table(tmp_path / "in.parquet", text=["", *TEXTS], label=[0] * (1 + len(TEXTS)))
    assert ask(path, "--classify", "text", to="o.parquet", model=folder).status == 3
    out = pq.read_table(tmp_path / "o.parquet")
    assert out.schema.field("probabilities").type == pa.struct({"no": pa.float64(), "yes, sure": pa.float64()})
    failed, *rest = out.to_pylist()
    assert (failed["answer_label"], failed["probabilities"], "no text" in failed["error"]) == (None, None, True)
    ranked = pipeline("text-classification", str(folder), device="cpu")(TEXTS, top_k=None)
    for ours, theirs in zip(rest, ranked, strict=True):
        assert ours["probabilities"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-4)
        assert ours["answer_label"] == theirs[0]["label"]
    as_json = ask(path, "--classify", "text", model=folder).rows
    assert [each["probabilities"] for each in as_json] == out["probabilities"].to_pylist()


def test_vllms_score_and_rerank_rows(run, output, reranker):
    folder, predict = reranker
    documents = TEXTS[:4]
    theirs = predict([(QUERY, text) for text in documents])
    rows = [
        row(0, "/v1/score", text_1=QUERY, text_2=documents),
        row(1, "/score", queries=[QUERY, "a"], documents=documents[:2]),
        row(2, "/v1/rerank", query=QUERY, documents=documents, top_n=3),
        row(3, "/v2/rerank", query=QUERY, documents=[LONG], truncate_prompt_tokens=-1),
        row(4, "/v1/score", queries=["a", "b"], documents=documents),
        row(5, "/v1/rerank", query=QUERY, documents=["a", LONG]),
        row(6, "/v1/rerank", query=QUERY, documents=[{"content": []}]),
        row(7, "/v1/score", text_1="a", queries="a", text_2="b"),
        row(8, "/v1/score", text_1="a"),
        chat(),
    ]
    assert run(rows, model=folder).status == 3
    several, paired, ranked, cut, *failed = bodies(output)
    assert several["data"] == [
        {"index": index, "object": "score", "score": pytest.approx(score, abs=1e-4)}
        for index, score in enumerate(theirs)
    ]
    assert paired["data"][1]["score"] == pytest.approx(predict(("a", documents[1])), abs=1e-4)
    assert ranked["results"] == [
        {"index": at, "document": {"text": documents[at]}, "relevance_score": pytest.approx(theirs[at], abs=1e-4)}
        for at in np.argsort(-theirs)[:3]
    ]
    assert ranked["usage"]["total_tokens"] == several["usage"]["prompt_tokens"]
    assert cut["usage"]["prompt_tokens"] == LONGEST
    assert [each["error"]["param"] for each in failed] == ["queries", *["documents"] * 2, "text_1", "documents", "url"]
    assert "document 1 have more than" in failed[1]["error"]["message"]


def test_a_model_that_generates_fails_a_row_to_rerank(run, output):
    run([chat(), row(0, "/v1/rerank", query="a", documents=["b"])])
    assert "use a model for a cross-encoder's scores" in bodies(output)[1]["error"]["message"]


def test_a_template_is_embedded_and_only_the_named_cell_is_cut(ask, tmp_path):
    model = save_encoder(folder := tmp_path / "m")
    path = table(tmp_path / "in.parquet", body=["is blue", LONG, None], year=[7, 8, 9])
    flags = "--embed", "{{ body }} ({{ year }})"
    done = ask(path, *flags, "--truncate", "body", model=folder)
    kept = LONG[: LONGEST - len(model.tokenizer.encode(" (8)"))]
    assert np.allclose(
        [each["embedding"] for each in done.rows[:2]], model.encode(["is blue (7)", f"{kept} (8)"]), atol=1e-4
    )
    assert [each["truncated"] for each in done.rows] == [False, True, None]
    whole = ask(path, *flags, "--reuse", done.stats["job"], model=folder)
    assert (whole.stats["rows"]["reused"], "more than 64 tokens" in whole.rows[1]["error"]) == (1, True)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--rerank q d --classify q", "--rerank and --classify cannot be combined"),
        ("--prompt {{q}} --rerank q d", "--prompt and --rerank cannot be combined"),
        ("--rerank q d --temperature 1", "--temperature does not apply to --rerank"),
        ("--rerank q d --score d", "--score does not apply to --rerank"),
        ("--classify q --dimensions 3", "--dimensions does not apply to --classify"),
        ("--classify q --chunk-tokens 9", "--chunk-tokens does not apply to --classify"),
        ("--prompt {{q}} --chunk-tokens 9", "--chunk-tokens does not apply to --prompt"),
        ("--chunk-tokens 9", "--chunk-tokens is for tables"),
        ("--embed q --chunk-overlap 0", "--chunk-overlap needs --chunk-tokens"),
        ("--embed q --chunk-tokens 9 --chunk-overlap 9", "--chunk-overlap must be less than --chunk-tokens"),
        ("--embed q --chunk-tokens 9 --truncate q", "cannot be combined"),
        ("--rerank q doc", "--rerank needs the column 'doc'"),
        ("--embed {{title}}", "--embed needs the column 'title'"),
        ("--embed {{1}}", "names no column"),
        ("--classify q --truncate d", "which the model does not read"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(ask, tmp_path, flags, said):
    refused = ask(table(tmp_path / "in.parquet", q=["a"], d=["b"]), *flags.split())
    assert (refused.status, said in refused.err) == (2, True), refused.err
