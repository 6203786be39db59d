"""A cross-encoder's scores are sentence-transformers', and a classifier's probabilities are transformers'."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from transformers import AutoTokenizer, pipeline

from support.models.encoders import LONGEST, TEXTS, save_classifier, save_encoder
from support.workers import worker_for
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Embedding, Encoding, Request, Reranking

WITH_HEADS = ["bert", "distilbert", "mpnet", "roberta", "xlm-roberta", "modernbert"]
QUERY = "is the sky blue"
PAIRS = [(QUERY, text) for text in TEXTS]
LABELS = ("bad", "fair", "good")


def answers(worker, request):
    run_to_end(worker.engine, sequences := worker.processor.to_sequences(request, 0.0))
    return worker.processor.to_result(request, sequences).answers


def pair_request(pairs, cut=None, **options):
    queries, documents = map(list, zip(*pairs, strict=True))
    return Request(documents, 0, encoding=Encoding(True, cut, "right"), reranking=Reranking(queries, **options))


def scores(worker, pairs, **options):
    return [answer.score for answer in answers(worker, pair_request(pairs, **options))]


def assert_classifies_as_the_pipeline(worker, model, texts, cut=None):
    ours = answers(worker, Request(texts, 0, encoding=Encoding(True, cut, "right"), classifies=True))
    theirs = pipeline("text-classification", str(model), device="cpu")(texts, top_k=None, truncation=True)
    for answer, ranked in zip(ours, theirs, strict=True):
        assert answer.probabilities == pytest.approx({each["label"]: each["score"] for each in ranked}, abs=1e-4)
        assert answer.label == ranked[0]["label"]


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = save_classifier(tmp_path_factory.mktemp("cross-encoder"))
    return worker_for(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", WITH_HEADS)
def test_each_family_reranks_packed_and_in_fixed_shapes(tmp_path, family):
    theirs = CrossEncoder(str(save_classifier(tmp_path, family)), device="cpu").predict(PAIRS)
    assert np.ptp(theirs) > 0.01
    for static_shapes in (None, True):
        assert scores(worker_for(tmp_path, static_shapes=static_shapes), PAIRS) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("distilbert", {}),
        ("bert", {"problem_type": "multi_label_classification"}),
        ("roberta", {"problem_type": "regression"}),
        ("modernbert", {"classifier_pooling": "mean"}),
    ],
)
def test_each_kind_of_problem_classifies_and_passes_the_self_check(tmp_path, family, options):
    worker = worker_for(save_classifier(tmp_path, family, LABELS, **options), always_check=True)
    assert_classifies_as_the_pipeline(worker, tmp_path, TEXTS)
    assert (worker.profile.labels, worker.profile.self_check.difference < 1e-4) == (LABELS, True)


def test_the_activation_and_the_prompt_that_sentence_transformers_saved(tmp_path):
    plain = str(save_classifier(tmp_path / "plain"))
    options = {"activation_fn": torch.nn.Tanh(), "prompts": {"ask": "a user: "}, "default_prompt_name": "ask"}
    CrossEncoder(plain, device="cpu", **options).save(str(tmp_path / "m"), create_model_card=False)
    model, worker = CrossEncoder(str(tmp_path / "m"), device="cpu"), worker_for(tmp_path / "m")
    assert scores(worker, PAIRS[:3]) == pytest.approx(model.predict(PAIRS[:3]), abs=1e-4)
    logits = model.predict(PAIRS[:3], activation_fn=torch.nn.Identity())
    assert scores(worker, PAIRS[:3], use_activation=False) == pytest.approx(logits, abs=1e-4)


def test_a_cross_encoder_whose_head_is_made_of_modules(tmp_path):
    from sentence_transformers.sentence_transformer import modules

    first, pooling = save_encoder(tmp_path / "embedder", "modernbert", "cls")
    head = modules.Dense(48, 1, activation_function=torch.nn.Identity(), module_output_name="scores")
    CrossEncoder(modules=[first, pooling, head], device="cpu").save(str(tmp_path / "m"), create_model_card=False)
    theirs = CrossEncoder(str(tmp_path / "m"), device="cpu").predict(PAIRS)
    assert scores(worker_for(tmp_path / "m"), PAIRS) == pytest.approx(theirs, abs=1e-4)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(5, LONGEST), st.sampled_from(["longer", "query", "document"])
)
def test_a_pair_is_cut_as_its_tokenizer_cuts_it(cross_encoder, query_length, document_length, limit, truncated_text):
    worker, tokenizer = cross_encoder
    pair = ("xyz" * 30)[:query_length], ("zqx" * 30)[:document_length]
    request = pair_request([pair], limit, truncated_text=truncated_text)
    whole = {"longer": 0, "query": document_length, "document": query_length}[truncated_text]
    if whole >= limit - 3:
        with pytest.raises(BadRequest, match=r"The (query and the document have|query has|document has) more than"):
            worker.processor.to_sequences(request, 0.0)
        return
    (sequence,) = worker.processor.to_sequences(request, 0.0)
    strategy = {"longer": "longest_first", "query": "only_first", "document": "only_second"}[truncated_text]
    theirs = tokenizer(*pair, truncation=strategy, max_length=limit)
    assert (sequence.prompt, sequence.params.second_text) == (theirs["input_ids"], sum(theirs["token_type_ids"]))
    assert sequence.is_truncated == (query_length + document_length + 3 > limit)


def test_each_text_of_a_pair_may_have_its_own_limit(cross_encoder):
    worker, tokenizer = cross_encoder
    request = pair_request([("xyzxyz", "z" * 10**6)], max_query_tokens=2, max_document_tokens=4)
    (sequence,) = worker.processor.to_sequences(request, 0.0)
    assert (sequence.prompt, sequence.is_truncated) == (tokenizer("xy", "zzzz")["input_ids"], True)


def test_a_separator_in_a_document_stays_text(cross_encoder):
    worker, _ = cross_encoder
    (sequence,) = worker.processor.to_sequences(pair_request([("a <end>", "<s> b <end> c")]), 0.0)
    assert (sequence.prompt.count(0), sequence.prompt.count(2)) == (1, 2)


def test_repeated_labels_keep_their_own_probabilities(tmp_path):
    worker = worker_for(save_classifier(tmp_path, labels=("crane", "crane", "crow")))
    (answer,) = answers(worker, Request(["a"], 0, classifies=True))
    assert list(answer.probabilities) == ["crane", "crane (1)", "crow"]
    assert sum(answer.probabilities.values()) == pytest.approx(1)


def test_a_cpu_scores_in_float32_unless_asked(tmp_path):
    save_classifier(tmp_path)
    assert [worker_for(tmp_path, dtype=name).profile.dtype for name in ("auto", "bfloat16")] == ["float32", "bfloat16"]


def test_a_model_is_refused_for_what_it_cannot_do(tmp_path, model_folder, cross_encoder):
    classifier = save_classifier(tmp_path / "classifier", labels=LABELS)
    save_encoder(embedder := tmp_path / "embedder")
    for folder, task, said in [
        (classifier, "rerank", "classifier with 3 labels; use --classify"),
        (classifier, "embed", "makes no embeddings"),
        (classifier, "generate", "is a classifier"),
        (embedder, "rerank", "has no head to rerank with"),
        (embedder, "classify", "has no head to classify with"),
        (model_folder, "rerank", "llama model, and a classifier or cross-encoder must be one of these: bert, distil"),
    ]:
        with pytest.raises(Refused, match=said):
            worker_for(folder, task=task)
    with pytest.raises(BadRequest, match="makes no embeddings; use --rerank"):
        cross_encoder[0].processor.to_sequences(Request(["a"], 0, embedding=Embedding()), 0.0)


def test_a_head_without_weights_or_with_an_unknown_activation_is_refused(tmp_path):
    def edit(folder, **changes):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return folder

    save_encoder(tmp_path / "m")
    with pytest.raises(Refused, match="has no weights for classifier"):
        worker_for(edit(tmp_path / "m-plain", architectures=["BertForSequenceClassification"]))
    with pytest.raises(Refused, match=r"activation mine\.Sigmoid"):
        worker_for(edit(save_classifier(tmp_path / "c"), sbert_ce_default_activation_function="mine.Sigmoid"))


@pytest.mark.slow
def test_a_real_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [*PAIRS, ("How large is Berlin?", "Berlin has 3.5 million people. " * 200), ("  Spaces\n", "")]
    theirs = CrossEncoder(name, device="cpu").predict(pairs)
    assert scores(worker_for(name, dtype="auto"), pairs, cut=-1) == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_a_real_classifier():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert_classifies_as_the_pipeline(worker_for(name, dtype="auto"), name, [*TEXTS, "A dull film. " * 200], cut=-1)
