"""No weight of a checkpoint is dropped or left random in silence."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models.decoders import save_model
from support.models.encoders import save_plain_encoder
from warmbatch_worker.checkpoints.model import load_encoder, load_weights
from warmbatch_worker.checkpoints.source import Models, find_model
from warmbatch_worker.config.settings import WorkerSettings
from warmbatch_worker.errors import Refused
from warmbatch_worker.startup.resolve import resolve_without_device


def with_head(folder, head):
    config = transformers.AutoConfig.from_pretrained(folder)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def add_tensor(folder, name):
    path = folder / "model.safetensors"
    save_file(
        {key: each.clone() for key, each in load_file(path).items()} | {name: torch.ones(4)}, path, {"format": "pt"}
    )


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification", "QuestionAnswering"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "xlm-roberta"])
def test_a_classifier_makes_no_embeddings_whatever_its_configuration_says(tmp_path, family, head):
    folder = with_head(save_plain_encoder(tmp_path, family), head)
    with pytest.raises(Refused, match=f"classifier or cross-encoder( .*{head}|, and makes no embeddings)"):
        resolve_without_device(Models(find_model(str(folder))), WorkerSettings(task="embed"), "cpu")
    edit_config(folder, architectures=None)
    with pytest.raises(Refused, match=r"has the weights (classifier|qa_outputs)\."):
        load_encoder(find_model(str(folder)), torch.float32)


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "PreTraining"), *((each, "MaskedLM") for each in ("distilbert", "mpnet", "roberta"))]
)
def test_a_pretraining_head_is_left_out_without_a_word(tmp_path, caplog, family, head):
    load_encoder(find_model(str(with_head(save_plain_encoder(tmp_path, family), head))), torch.float32)
    assert not [record for record in caplog.records if record.name.startswith("warmbatch")]


@pytest.mark.parametrize("engine", ["auto", "vllm"])
def test_a_reward_model_with_tied_embeddings_generates_nothing(tmp_path, engine):
    folder = with_head(save_model(tmp_path, tie_word_embeddings=True), "SequenceClassification")
    with pytest.raises(Refused, match="LlamaForSequenceClassification"):
        resolve_without_device(Models(find_model(str(folder))), WorkerSettings(engine=engine), "cpu")


@pytest.mark.parametrize("name", ["score.weight", "model.layers.0.self_attn.q_proj.bias", "model.layers.9.mlp.weight"])
def test_a_weight_that_answers_would_depend_on_is_not_dropped(tmp_path, name):
    add_tensor(folder := save_model(tmp_path), name)
    with pytest.raises(Refused, match=name):
        load_weights(find_model(str(folder)), torch.float32)


def test_scales_that_no_description_explains_are_not_dropped(tmp_path):
    add_tensor(folder := save_model(tmp_path), "model.layers.0.mlp.up_proj.weight_scale")
    with pytest.raises(Refused, match=r"no `quantization_config`.*--engine vllm"):
        load_weights(find_model(str(folder)), torch.float32)


@pytest.mark.parametrize(("layers", "said"), [(2, "has the weights"), (4, "has no weights")])
def test_an_encoder_with_another_number_of_layers_than_its_weights(tmp_path, layers, said):
    edit_config(folder := save_plain_encoder(tmp_path), num_hidden_layers=layers)
    with pytest.raises(Refused, match=said):
        load_encoder(find_model(str(folder)), torch.float32)


def test_a_value_head_is_mentioned_and_an_old_buffer_is_not(tmp_path, caplog):
    folder = save_model(tmp_path)
    for name in ("v_head.summary.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"):
        add_tensor(folder, name)
    load_weights(find_model(str(folder)), torch.float32)
    assert [record.message for record in caplog.records if record.name.startswith("warmbatch")] == [
        f"{folder} has weights that play no part in its answers, such as v_head.summary.weight."
    ]
