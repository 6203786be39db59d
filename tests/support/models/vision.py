"""Tiny vision-language models, pictures for them, and the answers that transformers gives."""

import io
import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from support.models.decoders import VOCABULARY, byte_level_tokenizer
from warmbatch_worker.checkpoints.source import find_model
from warmbatch_worker.checkpoints.vision import load_image_processor

CONTEXT = 512
_TEXT = {
    "vocab_size": VOCABULARY + 64,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.25,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": 32, "patch_size": 4, "initializer_range": 0.25}
_QWEN_VIT = {"depth": 2, "num_heads": 2, "patch_size": 4, "initializer_range": 0.25}
_LATER_QWEN_VIT = _QWEN_VIT | {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 48}
_AXES = {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}, "rope_theta": 100.0}
_QWEN = {
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "text": _AXES,
    "pixels": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 6400},
}
_IDEFICS = {
    "placeholder": "<image>",
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    "more_tokens": ["<global-img>", "<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))],
    "text": {"model_type": "llama"},
    "vision": _VIT,
    "config": {"scale_factor": 2},
    "options": {"image_seq_len": 16},
}
_TILES = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
VISION_MODELS = {
    "gemma3": {
        "processor": "Gemma3Processor",
        "placeholder": "<start_of_image>",
        "tokens": {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "text": {"head_dim": 16, "sliding_window": 40, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]},
        "vision": _VIT | {"image_size": 24},
        "config": {"mm_tokens_per_image": 36},
        "pixels": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}},
        "options": {"image_seq_length": 36},
    },
    "idefics3": _IDEFICS
    | {"processor": "Idefics3Processor", "pixels": _TILES | {"image_processor_type": "Idefics3ImageProcessor"}},
    "llava": {
        "processor": "LlavaProcessor",
        "placeholder": "<image>",
        "tokens": {"image_token": "<image>"},
        "text": {"model_type": "llama"},
        "vision": _VIT | {"model_type": "clip_vision_model"},
        "pixels": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32},
        "options": {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    },
    "qwen2_5_vl": _QWEN
    | {
        "processor": "Qwen2_5_VLProcessor",
        "vision": _LATER_QWEN_VIT | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen2_vl": _QWEN | {"processor": "Qwen2VLProcessor", "vision": _QWEN_VIT | {"embed_dim": 16, "hidden_size": 48}},
    "qwen3_vl": _QWEN
    | {
        "processor": "Qwen3VLProcessor",
        "text": _AXES | {"head_dim": 16},
        "vision": _LATER_QWEN_VIT | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    },
    "smolvlm": _IDEFICS
    | {"processor": "SmolVLMProcessor", "pixels": _TILES | {"image_processor_type": "SmolVLMImageProcessor"}},
}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_vision_model(folder, kind, seed=0, **text_changes):
    """Save the files that such a checkpoint has on the Hub, and return the model."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    row = VISION_MODELS[kind]
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([*row["tokens"].values(), *row.get("more_tokens", ())], special_tokens=True)
    template = _TEMPLATE.replace("PLACEHOLDER", row["placeholder"])
    tokenizer.chat_template = template.removeprefix("{{ bos_token }}") if kind == "llava" else template
    tokenizer.save_pretrained(folder)
    named = {"processor_class": row["processor"]}
    more = {"extra_special_tokens": row["tokens"], "model_input_names": ["input_ids", "attention_mask"]}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | named | row["tokens"]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | more))
    (folder / "preprocessor_config.json").write_text(json.dumps(row["pixels"] | named))
    (folder / "processor_config.json").write_text(json.dumps(row.get("options", {}) | named))
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in row["tokens"].items()}
    parts = json.loads(json.dumps({"text_config": _TEXT | row["text"] | text_changes, "vision_config": row["vision"]}))
    config = AutoConfig.for_model(kind, **parts, **row.get("config", {}), pad_token_id=1, tie_word_embeddings=False)
    config.update(ids)
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's begins as zeros, which would hide every image.
            parameter.normal_()
    model.save_pretrained(folder)
    return model


def picture(seed, size=(50, 30), mode="RGB", format="PNG", **options):
    """Return the bytes of a picture of random pixels."""
    pixels = np.random.default_rng(seed).bytes(size[0] * size[1] * len(mode))
    file = io.BytesIO()
    PIL.Image.frombytes(mode, size, pixels).save(file, format, **options)
    return file.getvalue()


def stock_answer(model, folder, parts, max_tokens):
    """Return the greedy tokens of transformers for a user's message, whose parts are texts and images' bytes."""
    processor = load_image_processor(find_model(str(folder)))
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [
        PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(part))) for part in parts if isinstance(part, bytes)
    ]
    adds = not text.startswith(processor.tokenizer.bos_token)  # As `apply_chat_template` decides when it tokenizes.
    inputs = processor(text=[text], images=[images] if images else None, add_special_tokens=adds, return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, [
        logits[0].log_softmax(-1)[token].item() for logits, token in zip(output.logits, tokens, strict=True)
    ]
