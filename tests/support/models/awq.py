"""Has GPTQModel quantize a tiny model with AWQ, and writes what that library answers. It runs in `.venv/gptq`."""

import json
import sys
from pathlib import Path

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig
from gptqmodel.quantization import FORMAT, METHOD
from transformers import AutoModelForCausalLM, AwqConfig

from support.models.decoders import save_model
from support.workers import prompt_of

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4}  # It takes only multiples of 64.
    original = save_model(folder / "original", num_hidden_layers=1, **sizes)
    config = QuantizeConfig(
        bits=4, group_size=32, sym=False, quant_method=METHOD.AWQ, format=FORMAT.GEMM, offload_to_disk=False
    )
    model = GPTQModel.load(str(original), config, device="cpu")
    samples = [{"input_ids": prompt_of(length), "attention_mask": [1] * length} for length in (40, 41)]
    model.quantize(samples, backend=BACKEND.AWQ_TORCH)
    model.save(str(folder / "awq"))
    loaded = AutoModelForCausalLM.from_pretrained(
        folder / "awq", device_map="cpu", dtype=torch.float16, quantization_config=AwqConfig(backend="torch_awq")
    )
    with torch.no_grad():
        logits = loaded(torch.tensor([prompt_of(30)])).logits[0]
    (folder / "logits.json").write_text(json.dumps(logits.tolist()))
