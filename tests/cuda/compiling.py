"""Compiles the kernels for cards that are not here, just as real models would launch them, and prints the results."""

import json
import re
import sys

import torch
import triton
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from support.cuda import A10, A100, H100, L40, launches_through
from warmbatch_worker.checkpoints.quantized.base import InputScheme
from warmbatch_worker.engines.fp8_linear import Fp8Linear, scaled_product
from warmbatch_worker.engines.input_rounding import InputRounding
from warmbatch_worker.engines.planned.step import Span, Step
from warmbatch_worker.engines.planned.triton_backend.backend import TritonBackend
from warmbatch_worker.engines.planned.triton_backend.kernels.draw import draw
from warmbatch_worker.engines.scaled_linear import FP8, ScaledLinear

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_GEMMA = {"hidden_size": 3584, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
_QWEN = {"hidden_size": 2688, "num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 96}
_GPT_OSS = {"num_local_experts": 4, "experts_implementation": "batched_mm"}  # That needs no weight's value.
_LLAMA4 = {"attention_chunk_size": 4096, "moe_layers": []}
# The card, the model, its type, and whether its cache is in FP8, and the kind of any FP8 in its weights.
CASES = {
    "Llama on an H100": (H100, "llama", _LLAMA, torch.bfloat16, False, None),
    "Llama in FP8 on an H100": (H100, "llama", _LLAMA, torch.bfloat16, True, "calibrated"),
    "FP8 blocks on an H100": (H100, "llama", _LLAMA, torch.bfloat16, True, "blocks"),
    "FP8 channels on an H100": (H100, "llama", _LLAMA, torch.bfloat16, True, "channels"),
    "Llama on an A100": (A100, "llama", _LLAMA, torch.bfloat16, False, None),
    "odd sizes and an FP8 cache on an A100": (A100, "qwen3", _QWEN, torch.float16, True, None),
    "an FP8 cache and blocks on an L40": (L40, "llama", _LLAMA, torch.bfloat16, True, "blocks"),
    "Gemma 2 on an A10": (A10, "gemma2", _GEMMA, torch.bfloat16, False, None),
    "sinks on an H100": (H100, "gpt_oss", _GPT_OSS, torch.bfloat16, False, None),
    "chunks on an A100": (A100, "llama4_text", _LLAMA4, torch.bfloat16, False, None),
    "float32 on an A10": (A10, "llama", _LLAMA, torch.float32, False, None),
}


class AbsentDriver:
    """Tells Triton which card to compile for. Each card is a device of its own, as Triton keeps kernels by device."""

    def __init__(self, card):
        self._capability = 10 * card.capability[0] + card.capability[1]

    def get_current_device(self):
        return self._capability

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)


class UntriedBackend(TritonBackend):
    def _try_kernels(self):
        """An error must show here, and not lead to the fallback."""


def in_fp8(layer, kind):
    if kind == "calibrated":
        return ScaledLinear(layer, 1.0, 1.0)
    outputs, inputs = layer.weight.shape
    scales = torch.empty(outputs, inputs // 128 if kind == "blocks" else 1, device="meta")
    rounding = InputRounding(InputScheme(is_fp8=True, group_size=128 if kind == "blocks" else None), {})
    return Fp8Linear(layer, layer.weight.to(FP8), scales, rounding, scaled_product)


def compile_case(card, kind, sizes, dtype, fp8_cache, fp8_weights):
    triton.runtime.driver.set_active(AbsentDriver(card))
    with torch.device("meta"):
        config = AutoConfig.for_model(kind, num_hidden_layers=1, vocab_size=128256, **sizes)
        model = AutoModelForCausalLM.from_config(config).to(dtype).requires_grad_(False)
    for name, layer in list(model.model.named_modules()):
        if fp8_weights and isinstance(layer, nn.Linear):
            model.model.set_submodule(name, in_fp8(layer, fp8_weights))
    kernels = {}

    def compile_only(kernel, _launch, arguments, keywords):
        compiled = kernel.run(*arguments, grid=(1,), warmup=True, **keywords)
        kernels[compiled.hash] = compiled

    with launches_through(compile_only):
        backend = UntriedBackend(model, context=8192, rows=4, tokens=64, card=card, record=None, fp8_cache=fp8_cache)
        backend.allocate(1)
        backend.forward(Step(tokens=[0] * 16, spans=[Span(0, 16, [0])], outputs=[15]))
        if sizes is _LLAMA and card in (A100, H100):  # It compiles slowly, and depends on little else.
            draw(backend.logits([0]), torch.zeros(1, 5, device="meta"))
    return [facts_of(each, card) for each in kernels.values()]


def facts_of(kernel, card):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "fits": bool(kernel.asm["cubin"]) and kernel.metadata.shared <= card.shared_memory,
        "has_atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "products": sorted(set(re.findall(r"\b(wgmma\.mma_async|mma)\.sync", ptx))),
        "loads_ahead": "cp.async" in ptx,
    }


if __name__ == "__main__":
    json.dump({name: compile_case(*case) for name, case in CASES.items()}, sys.stdout)
