"""Tiny random embedding models, saved by sentence-transformers itself."""

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, T5EncoderModel

from support.models.decoders import VOCABULARY, byte_level_tokenizer

LONGEST = 64
TEXTS = ["hello there", "The sky is blue.", "a", "the sea is green and " * 4, "Hello There", "hello there", "naïve 🙂"]
_T5 = {"d_kv": 12, "d_ff": 100}
FAMILIES = {
    "bert": ("bert", {"intermediate_size": 128, "hidden_size": 64}),
    "distilbert": ("distilbert", {"hidden_dim": 100}),
    "mpnet": ("mpnet", {"intermediate_size": 100}),
    "roberta": ("roberta", {"intermediate_size": 100}),
    "xlm-roberta": ("xlm-roberta", {"intermediate_size": 100}),
    "t5": ("t5", _T5),
    "t5-gated": ("t5", _T5 | {"feed_forward_proj": "gated-gelu"}),
}


def save_plain_encoder(folder, family="bert", seed=0):
    kind, options = FAMILIES[family]
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    positions = {} if kind == "t5" else {"max_position_embeddings": LONGEST + 2, "initializer_range": 0.2}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | positions | options, pad_token_id=1)
    model = (T5EncoderModel(config) if kind == "t5" else AutoModel.from_config(config)).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    tokenizer = byte_level_tokenizer()
    marks = processors.TemplateProcessing(single="<s> $A <end>", special_tokens=[("<s>", 0), ("<end>", 2)])
    tokenizer.backend_tokenizer.post_processor = marks
    tokenizer.model_max_length = LONGEST
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


def save_encoder(folder, family="bert", pooling="mean", later=(), include_prompt=True, seed=0, **options):
    """Save an embedding model, and return it as sentence-transformers reads it back."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(str(save_plain_encoder(folder.with_name(f"{folder.name}-plain"), family, seed)))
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
