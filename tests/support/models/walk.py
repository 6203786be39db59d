"""Tiny models of all of transformers' causal types, with every length that a configuration names made small.

Run it to print the table in docs/reference/models/model-types.md: `PYTHONPATH=tests python -m support.models.walk`.
"""

import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.models.decoders import CONTEXT, VOCABULARY
from warmbatch_worker.architectures.table import planned_support
from warmbatch_worker.checkpoints.model import _generates_text
from warmbatch_worker.selfcheck.trial import why_trial_fails

_LAYERS = 4
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "attention_chunk_size": 50,
    "floor_scale": 30,
    "n_shared_experts": 1,
}
_PATTERNS = {r".*(intermediate_size|ffn_dim).*": 48, r"(moe_)?(n|num)_(local_|routed_)?experts": 4}
# These types' defaults leave out what their models are known for.
_AS_PUBLISHED = {
    "hyperclovax": {"logits_scaling": 0.125},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def generating_configs():
    """Yield a configuration for each causal type that generates text. It is tiny, if the type takes our sizes."""
    for model_type in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        for make in (tiny_config, lambda name: CONFIG_MAPPING[name]()):
            try:
                config = make(model_type)
            except Exception:  # Each type checks its settings in its own way, and a few have no defaults.
                continue
            if config.model_type == model_type and _generates_text(config) and not config.is_encoder_decoder:
                yield config
            break


def tiny_config(model_type, **overrides):
    """Return the type's default configuration, with small sizes. A window that it has covers 21 tokens."""
    default = CONFIG_MAPPING[model_type]()
    sizes = {name: size for name, size in _SIZES.items() if name in vars(default) or name in default.attribute_map}
    for pattern, size in _PATTERNS.items():
        sizes |= {name: size for name, value in vars(default).items() if re.fullmatch(pattern, name) and value != 0}
    if getattr(default, "sliding_window", None):
        sizes["sliding_window"] = 21
    return CONFIG_MAPPING[model_type](**sizes | _AS_PUBLISHED.get(model_type, {}) | overrides)


def place_of(config):
    """Return the row of the docs' table in which a type belongs."""
    if planned_support(config).is_listed:
        return "Listed"
    if why_trial_fails(config, CONTEXT, "cpu", has_static_shapes=False):
        return "Padded"
    return "Mixtures after a trial" if planned_support(config).keeps_experts else "After a trial"


def model_of(config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases and norms start out neutral, which would hide their misuse.
            parameter += 0.2 * torch.randn_like(parameter)
    return model


if __name__ == "__main__":
    places = {config.model_type: place_of(config) for config in generating_configs()}
    for heading in ("Listed", "After a trial", "Mixtures after a trial", "Padded"):
        names = ", ".join(f"`{name}`" for name, place in places.items() if place == heading)
        print(f"| {heading} | {names} |")
