"""The encoder's vectors are sentence-transformers'."""

import json
import random

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from support.models.encoders import FAMILIES, LONGEST, TEXTS, save_encoder, save_plain_encoder
from support.workers import worker_for
from warmbatch_worker.checkpoints.outline import read_outline
from warmbatch_worker.checkpoints.source import find_model
from warmbatch_worker.config.settings import DecodingOptions, Fp8Settings
from warmbatch_worker.errors import BadRequest, Refused
from warmbatch_worker.loading.quantization.calibration import run_to_end
from warmbatch_worker.request import Embedding, Encoding, Request

PROMPTS = {"prompts": {"query": "a user asks: ", "passage": "the sky: "}}


def embed(worker, texts, cut=None, **wishes):
    request = Request(texts, 0, encoding=Encoding(True, cut, "right"), embedding=Embedding(**wishes))
    run_to_end(worker.engine, sequences := worker.processor.to_sequences(request, 0.0))
    return np.array(
        [np.frombuffer(each.embedding, np.float32) for each in worker.processor.to_result(request, sequences).answers]
    )


def assert_same(ours, theirs):
    """Far closer than a cosine of 0.9999, and equally long."""
    assert np.linalg.norm(ours - theirs, axis=1).max() < 1e-4 * np.linalg.norm(theirs, axis=1).min()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_packed_and_in_fixed_shapes(tmp_path, family):
    theirs = save_encoder(tmp_path / "model", family).encode(TEXTS)
    for static_shapes in (None, True):
        assert_same(embed(worker_for(tmp_path / "model", static_shapes=static_shapes), TEXTS), theirs)


@pytest.mark.parametrize(
    ("family", "pooling"), [("qwen3", "lasttoken"), ("modernbert", "cls"), ("embeddinggemma", "mean")]
)
def test_the_newer_families_as_they_are_published_pass_the_self_check(tmp_path, family, pooling):
    model = save_encoder(tmp_path / "m", family, pooling, ["dense", "normalize"], **PROMPTS)
    worker = worker_for(tmp_path / "m", always_check=True)
    assert_same(embed(worker, TEXTS, prompt_name="query"), model.encode(TEXTS, prompt_name="query"))
    assert worker.profile.self_check.difference < 1e-4


@pytest.mark.parametrize("family", ["modernbert", "mistral"])
def test_a_sliding_window_over_a_text_of_several_blocks(tmp_path, family):
    model = save_encoder(tmp_path / "m", family, plain={"longest": 700})
    texts = ["".join(random.Random(size).choices("xyz", k=size)) for size in (690, 530, 256, 255, 3)]
    for static_shapes in (None, True):
        assert_same(embed(worker_for(tmp_path / "m", static_shapes=static_shapes), texts), model.encode(texts))


def test_a_model_that_reads_its_text_through_a_chat_template(tmp_path):
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content | trim }}.<end>{% endfor %}"
    model = save_encoder(tmp_path / "m", "qwen3", "lasttoken", plain={"chat_template": template}, **PROMPTS)
    worker = worker_for(tmp_path / "m")
    texts = [*TEXTS, " spaces ", "the sea, " * 50]
    for name in (None, "query"):
        assert_same(embed(worker, texts, cut=-1, prompt_name=name), model.encode(texts, prompt_name=name))


def test_a_decoder_embeds_only_if_it_was_trained_to_and_is_not_rewired(tmp_path):
    save_encoder(tmp_path / "m", "qwen3")
    with pytest.raises(Refused, match="use a model that was trained to embed"):
        worker_for(tmp_path / "m-plain", task="embed")
    assert not read_outline(find_model(str(tmp_path / "m-plain"))).is_encoder
    path = tmp_path / "m" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_causal": False}))
    with pytest.raises(Refused, match="qwen3 model of another kind"):
        worker_for(tmp_path / "m")


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize(
    "pooling", ["cls", "lasttoken", "max", "weightedmean", ("mean_sqrt_len_tokens", "cls")], ids=str
)
def test_poolings_and_a_default_prompt(tmp_path, pooling, include_prompt):
    model = save_encoder(tmp_path / "m", "bert", pooling, (), include_prompt, **PROMPTS, default_prompt_name="query")
    assert_same(embed(worker_for(tmp_path / "m", static_shapes=include_prompt), TEXTS), model.encode(TEXTS))


@pytest.mark.parametrize("later", [["dense", "normalize"], ["norm", "residual"]], ids=str)
def test_later_layers_and_shortened_vectors(tmp_path, later):
    theirs, worker = save_encoder(tmp_path / "m", later=later).encode(TEXTS), worker_for(tmp_path / "m")
    assert_same(embed(worker, TEXTS), theirs)
    scale = np.linalg.norm(theirs[:, :7], axis=1, keepdims=True) if "normalize" in later else 1
    assert_same(embed(worker, TEXTS, dimensions=7), theirs[:, :7] / scale)
    with pytest.raises(BadRequest, match="vectors have 20"):
        embed(worker, TEXTS, dimensions=21)


def test_a_named_prompt_replaces_the_default_one(tmp_path):
    model, folder = save_encoder(tmp_path / "m", **PROMPTS, default_prompt_name="query"), tmp_path / "m"
    assert_same(
        embed(worker := worker_for(folder), TEXTS, prompt_name="passage"), model.encode(TEXTS, prompt_name="passage")
    )
    assert_same(embed(worker, TEXTS, prompt_prefix=""), model.encode(TEXTS, prompt=""))
    with pytest.raises(BadRequest, match=r"no prompt named 'qery'; it has .*query"):
        embed(worker, TEXTS, prompt_name="qery")


def test_the_older_files_and_none_at_all(tmp_path):
    folder = save_plain_encoder(tmp_path / "m")
    assert_same(embed(worker_for(folder), TEXTS), SentenceTransformer(str(folder)).encode(TEXTS))
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"name": kind, "path": p, "type": f"sentence_transformers.models.{kind}"} for p, kind in modules
        ],
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
        "1_Pooling/config.json": {"word_embedding_dimension": 64, "pooling_mode_cls_token": True},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    assert_same(embed(worker_for(folder), TEXTS, cut=-1), SentenceTransformer(str(folder)).encode(TEXTS))
    files["modules.json"].append({"path": "3_LSTM", "type": "sentence_transformers.models.LSTM"})
    (folder / "modules.json").write_text(json.dumps(files["modules.json"]))
    with pytest.raises(Refused, match="has the module LSTM"):
        worker_for(folder)


def test_a_long_text_fails_unless_it_may_be_cut(tmp_path):
    model, long = save_encoder(tmp_path / "m", "mpnet"), ["the sea, " * 50, "x" * 10**6]
    assert_same(embed(worker := worker_for(tmp_path / "m"), long, cut=-1), model.encode(long))
    with pytest.raises(BadRequest, match=f"more than {LONGEST} tokens"):
        embed(worker, long)


def test_packs_have_no_padding_or_a_few_shapes_that_the_warm_up_has_met(tmp_path, monkeypatch):
    from warmbatch_worker.engines.encoder.stage import PipelineStage

    folder, seen, forward = save_plain_encoder(tmp_path / "m"), [], PipelineStage.forward
    monkeypatch.setattr(PipelineStage, "forward", lambda stage, *given: seen.append(given) or forward(stage, *given))
    texts = ["".join(random.Random(at).choices("xyz", k=1 + at % 60)) for at in range(200)]
    for static_shapes in (None, True):
        worker = worker_for(folder, static_shapes=static_shapes, max_num_seqs=32, max_num_batched_tokens=256)
        warm = {blocks for _, _, blocks, _ in seen}
        seen.clear()
        assert len(embed(worker, texts * 2)) == 400
        if static_shapes:
            assert {blocks for _, _, blocks, _ in seen} <= warm and len(warm) <= 10
        else:
            assert sum(inputs.shape[1] for inputs, *_ in seen) == sum(len(text) + 2 for text in set(texts))
        seen.clear()


def test_bfloat16_is_close(tmp_path):
    theirs = save_encoder(tmp_path / "m", later=["normalize"]).encode(TEXTS)
    assert 0.99 < (embed(worker_for(tmp_path / "m", dtype="bfloat16"), TEXTS) * theirs).sum(1).min() < 1


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"fp8": Fp8Settings()}, "does not support FP8"),
        ({"decoding": DecodingOptions(num_beams=2)}, "has no --num-beams"),
        ({"kv_cache_memory_bytes": 10**6}, "has no --kv-cache-memory-bytes"),
        ({"max_model_len": 999}, "has 66 positions"),
    ],
)
def test_what_the_encoder_cannot_honour_is_refused(tmp_path, settings, said):
    with pytest.raises(Refused, match=said):
        worker_for(save_plain_encoder(tmp_path), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_models(name):
    texts = [*TEXTS, "  Spaces around.\n", "a long text. " * 300]
    assert_same(embed(worker_for(name), texts, cut=-1), SentenceTransformer(name, device="cpu").encode(texts))
