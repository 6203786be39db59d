"""A checkpoint that also has parts for images answers text as the whole model does."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from support.batches import bodies, completion
from support.models.decoders import CONTEXT, TEMPLATE, VOCABULARY, byte_level_tokenizer
from support.models.vision import VISION_MODELS
from support.workers import prompt_of, request, stock_tokens, tokens, worker_for
from warmbatch_worker.architectures.table import model_types
from warmbatch_worker.checkpoints.model import load_tokenizer
from warmbatch_worker.checkpoints.outline import read_outline
from warmbatch_worker.checkpoints.source import find_model
from warmbatch_worker.errors import Refused

ROWS = [(7, 5), (40, 4)]
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
GEMMA4 = {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
LLAMA_VISION = VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# The text model's options, those of the images' model, and the engine that the text model gets.
LLAMA_ENGINE = "padded" if transformers.__version__.startswith("4.") else "planned"
COMPOSITES = {
    "gemma3": (WINDOWS, VISION, "planned"),
    "gemma4": (WINDOWS | GEMMA4, VISION | {"num_key_value_heads": 2, "head_dim": 8}, "padded"),
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, VISION | {"model_type": "pixtral"}, "planned"),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 64}, LLAMA_VISION, LLAMA_ENGINE),
    "qwen3_5": (HYBRID, QWEN_VISION, "padded"),
    "qwen3_5_moe": (HYBRID | EXPERTS | {"shared_expert_intermediate_size": 16}, QWEN_VISION, "padded"),
}


def save_composite(folder, kind, is_tied=False):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    text, vision, _ = COMPOSITES[kind]
    tying = {"tie_word_embeddings": is_tied}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, text_config=TEXT | text | tying, vision_config=dict(vision), **tying)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return model


def answers(worker):
    return tokens(worker, [request(*row) for row in ROWS])


def test_every_type_that_claims_a_text_model_is_tested():
    assert sorted(COMPOSITES | VISION_MODELS) == model_types(lambda each: each.has_text_model)


@pytest.mark.parametrize(("kind", "is_tied"), [*((kind, False) for kind in COMPOSITES), ("gemma3", True)])
def test_the_text_model_gives_the_whole_models_tokens(tmp_path, kind, is_tied):
    whole = save_composite(tmp_path, kind, is_tied)
    worker = worker_for(tmp_path)
    assert worker.profile.engine == COMPOSITES[kind][2]
    assert answers(worker) == stock_tokens(whole, ROWS)
    assert read_outline(find_model(str(tmp_path))).model_type == whole.config.text_config.model_type


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_ways_of_naming_the_weights(tmp_path, prefix):
    whole = save_composite(tmp_path, "mistral3")
    weights = {key.replace("model.language_model.", prefix): value.clone() for key, value in whole.state_dict().items()}
    if prefix.startswith("language_model"):
        weights["language_model.lm_head.weight"] = weights.pop("lm_head.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert answers(worker_for(tmp_path)) == stock_tokens(whole, ROWS)


def test_a_missing_or_unknown_weight_of_the_text_model_is_still_refused(tmp_path):
    save_composite(tmp_path, "mistral3")
    weights = load_file(path := tmp_path / "model.safetensors")
    key = next(key for key in weights if "language_model" in key and key.endswith("1.mlp.up_proj.weight"))
    save_file(weights | {key.replace("up_proj", "side_proj"): weights[key].clone()}, path, {"format": "pt"})
    with pytest.raises(Refused, match="side_proj"):
        worker_for(tmp_path)
    save_file({name: value for name, value in weights.items() if name != key}, path, {"format": "pt"})
    with pytest.raises(Refused, match=r"no weights for .*up_proj"):
        worker_for(tmp_path)


def test_the_whole_models_end_tokens_and_its_processors_chat_template_count(tmp_path):
    save_composite(tmp_path, "gemma3")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"eos_token_id": [1, 77]}))
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    worker = worker_for(tmp_path)
    assert tokens(worker, [request(5, 9, logit_bias={77: 100})]) == [[77]]
    assert load_tokenizer(find_model(str(tmp_path))).chat_template == TEMPLATE


def test_plan_and_run_take_it_like_any_model(tmp_path, run, warmbatch):
    whole = save_composite(tmp_path / "model", "gemma3")
    done = run([completion(prompt_of(7), max_tokens=5, return_token_ids=True)], model=tmp_path / "model")
    assert [bodies(tmp_path / "out.jsonl")[0]["choices"][0]["token_ids"]] == stock_tokens(whole, ROWS[:1]), done.err
    planned = warmbatch("plan", tmp_path / "batch.jsonl", "--model", tmp_path / "model")
    assert planned.status == 0, planned.err


def test_another_composite_is_refused_with_the_engine_that_may_run_it(tmp_path):
    AutoConfig.for_model("paligemma").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Refused, match=r"paligemma.* is not supported.*--engine vllm"):
        worker_for(tmp_path)
