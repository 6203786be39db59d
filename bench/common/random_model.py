"""Write a Llama of 1.5 billion random weights, with the small model's tokenizer: `random_model FOLDER`."""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from common.workloads import MODEL

SIZES = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 30,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": False,
}


def save(folder: Path) -> None:
    config = AutoConfig.from_pretrained(MODEL, **SIZES)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.to_empty(device="cpu").requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter.fill_(1)
        else:
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


if __name__ == "__main__":
    save(Path(sys.argv[1]))
