"""Builds a model's twin: all its layers and settings, but narrow and with random weights, so it needs no download."""

import copy
import math
import re
from typing import Any

import torch
from transformers import AutoModelForCausalLM

_VOCABULARY = 256
_HEADS = 4
_MAX_PARAMETERS = 100_000_000
_LOGIT_GAIN = 3.0  # Logits must be large enough for a soft cap to show.
# The most that each of these settings may be. Every token goes to every expert, since a rounding error could tip
# a choice among them.
_SIZES = {
    r"vocab_size.*": _VOCABULARY,
    r"pad_token_id": 1,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner).*": 32,
    r"(moe_)?(n|num)_(local_|routed_)?experts|num_experts_per_tok(en)?|moe_k|moe_top_?k": 4,
    r"n_group|topk_group": 1,
}


def build_twin(config: Any) -> Any:
    """Return the twin in float32, with transformers' plain attention. The same configuration gives the same twin."""
    narrow = _narrowed(config)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(narrow), trust_remote_code=False)
    if sum(parameter.numel() for parameter in skeleton.parameters()) > _MAX_PARAMETERS:
        raise ValueError("its sizes have unknown names, so a small copy cannot be made")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        twin = AutoModelForCausalLM.from_config(narrow, attn_implementation="eager", trust_remote_code=False)
        twin = twin.float().eval().requires_grad_(False)
        for parameter in twin.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=1 / math.sqrt(parameter.shape[-1]))
            else:  # Biases and norms start out neutral, which would hide their misuse.
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    twin.get_output_embeddings().weight.mul_(_LOGIT_GAIN)
    return twin


def _narrowed(config: Any) -> Any:
    """Return the configuration with fewer heads of the same size, and with small MLPs and few tokens."""
    narrow = copy.deepcopy(config)
    heads = config.num_attention_heads
    narrow.hidden_size = config.hidden_size // heads * _HEADS
    narrow.num_attention_heads = _HEADS
    if kv_heads := getattr(config, "num_key_value_heads", None):
        narrow.num_key_value_heads = _HEADS if kv_heads == heads else min(kv_heads, _HEADS // 2)
    for name, value in vars(config).items():
        if name in ("quantization_config", "auto_map"):
            delattr(narrow, name)
        elif name in ("dtype", "torch_dtype"):
            setattr(narrow, name, torch.float32)
        elif type(value) is int:
            limits = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
            if (limit := next(limits, None)) and value > limit:
                setattr(narrow, name, limit)
    return narrow
