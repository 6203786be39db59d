"""Tiny random models, and tokenizers for them."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

VOCABULARY = 330
CONTEXT = 256
SPECIAL = ["<s>", "</s>", "<end>"]
TEMPLATE = (
    "{{ bos_token }}{% if mood %}[{{ mood }}]{% endif %}{% if dated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'function' %}{{ raise_exception('No functions') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
_CORPUS = ["The sky is blue and the sea is green.", "a user asks, an assistant answers: the bluebird is in the sky"] * 9

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.25,  # Large enough that a wrong key or position changes the answer.
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_GATED = {"intermediate_size": 100, "num_key_value_heads": 2, "tie_word_embeddings": False}
_MIXED_WINDOWS = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_MULTIPLIERS = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
VARIANTS = {
    "llama": ("llama", _GATED),
    "llama-biases": ("llama", _GATED | {"attention_bias": True, "mlp_bias": True, "rope_scaling": _LLAMA3_ROPE}),
    "llama-wide": ("llama", _GATED | {"hidden_size": 160, "head_dim": 80, "intermediate_size": 900}),
    "llama-relu": ("llama", _GATED | {"hidden_act": "relu", "sliding_window": 5, "tie_word_embeddings": True}),
    "mistral": ("mistral", _GATED | {"sliding_window": 70, "head_dim": 12}),
    "qwen2": ("qwen2", _GATED | _MIXED_WINDOWS | {"use_sliding_window": True}),
    "qwen2-plain": ("qwen2", _GATED),
    "qwen3": ("qwen3", _GATED | {"head_dim": 16, "num_key_value_heads": 1}),
    "gemma": ("gemma", _GATED | {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        _GATED | _MIXED_WINDOWS | {"head_dim": 16, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 9.0},
    ),
    "gemma3": ("gemma3_text", _GATED | _MIXED_WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 8}),
    "phi3": ("phi3", _GATED | {"sliding_window": 33, "partial_rotary_factor": 0.5}),
    "glm4": ("glm4", _GATED | {"head_dim": 16}),
    "granite": ("granite", _GATED | _MULTIPLIERS),
    "ministral": ("ministral", _GATED | _MIXED_WINDOWS | {"head_dim": 12}),
    "olmo2": ("olmo2", _GATED),
    "olmo3": ("olmo3", _GATED | _MIXED_WINDOWS),
    "smollm3": ("smollm3", _GATED | {"no_rope_layers": [1, 0]}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 100}),
}
_EXPERTS = _GATED | {"intermediate_size": 96, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 5, "moe_intermediate_size": 40}
_LLAMA4 = {
    "num_local_experts": 4,
    "head_dim": 12,
    "intermediate_size": 40,
    "intermediate_size_mlp": 56,
    "moe_layers": [0],
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 50,
    "floor_scale": 30,
    "attn_scale": 0.5,
}
MIXTURES = {
    "mixtral": ("mixtral", _EXPERTS | {"num_local_experts": 4, "sliding_window": 70, "head_dim": 12}),
    "qwen2-moe": (
        "qwen2_moe",
        _QWEN_EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]},
    ),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS | _MIXED_WINDOWS | {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 40},
    ),
    "llama4": ("llama4_text", _EXPERTS | _LLAMA4),
    "qwen3-moe": ("qwen3_moe", _QWEN_EXPERTS | {"head_dim": 16, "norm_topk_prob": True}),
}
_T5 = {"d_kv": 12, "d_ff": 100, "num_decoder_layers": 2, "decoder_start_token_id": 1, "initializer_factor": 1.5}
PADDED_VARIANTS = {
    "mpt": ("mpt", {"max_seq_len": CONTEXT}),
    "bloom": ("bloom", {}),
    "falcon": ("falcon", {}),
    "starcoder2": ("starcoder2", {"intermediate_size": 96, "num_key_value_heads": 2}),
    "t5": ("t5", _T5),
    "persimmon": ("persimmon", {"intermediate_size": 100, "hidden_size": 64}),
}


# vLLM's CPU kernels take only some sizes of head.
_FOR_VLLM = {"llama-heads": ("llama", _GATED | {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128})}


def tiny_model(variant="llama", dtype=torch.float32, seed=0, **overrides):
    kind, options = (VARIANTS | MIXTURES | PADDED_VARIANTS | _FOR_VLLM)[variant]
    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {kind}")
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **_COMMON | options | overrides)
    loader = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = loader.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 or name.endswith(
            "bias"
        ):  # Biases and norms start out neutral, which would hide their misuse.
            parameter += 0.2 * torch.randn_like(parameter)
        parameter.data = parameter.data.to(dtype)
    return model


def byte_level_tokenizer():
    """Return one like Llama 3's: it adds a beginning token, and so does its chat template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return _wrap(tokenizer)


def sentencepiece_tokenizer():
    """Return one like Llama 2's: words carry their space, the first one's is dropped, and rare characters are bytes."""
    words = ["▁The", "▁sky", "▁is", "▁blue", "bird", "▁a", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrap(tokenizer)


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "additional_special_tokens": ["<end>"]}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special)


def save_model(folder, tokenizer=None, **options):
    tiny_model(**options).save_pretrained(folder)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder
