"""The sizes of the models that are counted, and the bytes that no engine can avoid moving for them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """A dense decoder like Llama. The properties are those of one rank's share."""

    name: str
    model_type: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int
    ranks: int = 1

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def layer_values(self) -> int:
        """The number of weights in all layers' matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.mlp_width) // self.ranks

    @property
    def head_values(self) -> int:
        """The number of weights in the output head."""
        return self.width * self.vocabulary // self.ranks

    @property
    def token_values(self) -> int:
        """The number of values that one token has in the KV cache."""
        return 2 * self.layers * self.kv_heads * self.head_size // self.ranks

    def necessary_bytes(self, cached_tokens: int, dtype: str) -> int:
        """Return the bytes of one read of the weights and of that many tokens. FP8 leaves the output head as it is."""
        value_bytes = 1 if dtype == "fp8" else 2
        return (self.layer_values + cached_tokens * self.token_values) * value_bytes + 2 * self.head_values

    def hf_config(self) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.positions,
            "sliding_window": None,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
        }

    def save(self, folder: Path) -> None:
        """Write a checkpoint without weights. Its tokenizer knows one word, since rows are given as ids."""
        vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3}
        files = {
            "config.json": self.hf_config(),
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
            "tokenizer.json": {
                "added_tokens": [],
                "pre_tokenizer": {"type": "Whitespace"},
                "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
            },
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))


_LLAMA_3 = {"model_type": "llama", "kv_heads": 8, "vocabulary": 128_256, "positions": 131_072}

MODELS = {
    "llama-8b": ModelSizes(name="Llama-3.1-8B", layers=32, width=4096, mlp_width=14_336, heads=32, **_LLAMA_3),
    "mistral-7b": ModelSizes(
        name="Mistral-7B",
        model_type="mistral",
        layers=32,
        width=4096,
        mlp_width=14_336,
        heads=32,
        kv_heads=8,
        vocabulary=32_768,
        positions=32_768,
    ),
    "llama-70b": ModelSizes(
        name="Llama-3.3-70B", layers=80, width=8192, mlp_width=28_672, heads=64, ranks=8, **_LLAMA_3
    ),
}
