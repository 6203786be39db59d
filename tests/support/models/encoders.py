"""Tiny random embedding models and classifiers, saved by sentence-transformers and transformers themselves."""

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, T5EncoderModel

from support.models.decoders import VOCABULARY, byte_level_tokenizer

LONGEST = 64
TEXTS = ["hello there", "The sky is blue.", "a", "the sea is green and " * 4, "Hello There", "hello there", "naïve 🙂"]
_T5 = {"d_kv": 12, "d_ff": 100}
_MODERNBERT = {"intermediate_size": 100, "local_attention": 8, "global_attn_every_n_layers": 2}
_MODERNBERT |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
_DECODER = {"intermediate_size": 100, "num_key_value_heads": 2}
_GEMMA = _DECODER | {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": 8}
_GEMMA |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
FAMILIES = {
    "bert": ("bert", {"intermediate_size": 128, "hidden_size": 64}),
    "distilbert": ("distilbert", {"hidden_dim": 100}),
    "mpnet": ("mpnet", {"intermediate_size": 100}),
    "roberta": ("roberta", {"intermediate_size": 100}),
    "xlm-roberta": ("xlm-roberta", {"intermediate_size": 100}),
    "t5": ("t5", _T5),
    "t5-gated": ("t5", _T5 | {"feed_forward_proj": "gated-gelu"}),
    "modernbert": ("modernbert", _MODERNBERT),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 16}),
    "mistral": ("mistral", _DECODER | {"sliding_window": 6}),
    "embeddinggemma": ("gemma3_text", _GEMMA | {"use_bidirectional_attention": True}),
    "gemma3": ("gemma3_text", _GEMMA),
}


def _config(family, **more):
    kind, options = FAMILIES[family]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    positions = {} if kind == "t5" else {"max_position_embeddings": LONGEST + 2, "initializer_range": 0.2}
    return AutoConfig.for_model(kind, **sizes | positions | options | more, pad_token_id=1)


def _save(folder, model, longest=LONGEST, chat_template=None):
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    is_bert = model.config.model_type == "bert"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <end>",
        pair="<s> $A <end> $B:1 <end>:1" if is_bert else "<s> $A <end> <end> $B <end>",
        special_tokens=[("<s>", 0), ("<end>", 2)],
    )
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if is_bert else [])]
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = inputs
    tokenizer.model_max_length = longest
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return folder


def save_plain_encoder(folder, family="bert", seed=0, longest=LONGEST, chat_template=None):
    torch.manual_seed(seed)
    config = _config(family, **{} if longest == LONGEST else {"max_position_embeddings": longest})
    if family == "qwen3":  # Qwen3-Embedding is saved as a model that generates.
        model = AutoModelForCausalLM.from_config(config)
    else:
        model = T5EncoderModel(config) if config.model_type == "t5" else AutoModel.from_config(config)
    return _save(folder, model, longest, chat_template)


def save_classifier(folder, family="bert", labels=("score",), **options):
    """Save a model for sequence classification. With one label it is a cross-encoder."""
    torch.manual_seed(0)
    config = _config(family, id2label=dict(enumerate(labels)), **options)
    return _save(folder, AutoModelForSequenceClassification.from_config(config))


def save_encoder(folder, family="bert", pooling="mean", later=(), include_prompt=True, seed=0, plain=None, **options):
    """Save an embedding model, and return it as sentence-transformers reads it back.

    `plain` has further arguments of `save_plain_encoder`.
    """
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = save_plain_encoder(folder.with_name(f"{folder.name}-plain"), family, seed, **plain or {})
    first = modules.Transformer(str(base))
    width = first.get_embedding_dimension()
    makers = {
        "dense": lambda: modules.Dense(width, 20),
        "residual": lambda: modules.Dense(width, 20, activation_function=torch.nn.GELU(), use_residual=True),
        "norm": lambda: modules.LayerNorm(width),
        "normalize": modules.Normalize,
    }
    parts = [first, modules.Pooling(width, pooling, include_prompt), *(makers[name]() for name in later)]
    SentenceTransformer(modules=parts, device="cpu", **options).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")
