"""The benchmark's engine of vllm-gaudi's design gives a real model's logits, so its counts are of a whole step."""

from dataclasses import replace

import pytest
import torch

from counting import reference
from counting.models import ModelSizes
from counting.reference import ReferenceEngine, ReferenceLayer, ReferenceRow, ReferenceWeights
from support.models.decoders import VOCABULARY, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")

SIZES = ModelSizes(
    name="tiny",
    model_type="llama",
    layers=2,
    width=48,
    mlp_width=100,
    heads=4,
    kv_heads=2,
    vocabulary=VOCABULARY,
    positions=256,
)
TEXTS = [[5, 6, 7, 8, 9, 10, 11, 12, 13, 14], [5, 6, 7, 8, 30, 31, 32]]  # They share their first block.


def weights_of(model):
    def merged(*linears):
        return torch.cat([linear.weight for linear in linears]).T.to("hpu")

    layers = [
        ReferenceLayer(
            attention_norm=layer.input_layernorm.weight.to("hpu"),
            qkv=merged(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
            output=merged(layer.self_attn.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.to("hpu"),
            gate_up=merged(layer.mlp.gate_proj, layer.mlp.up_proj),
            down=merged(layer.mlp.down_proj),
        )
        for layer in model.model.layers
    ]
    embedding, norm = model.model.embed_tokens.weight.to("hpu"), model.model.norm.weight.to("hpu")
    return ReferenceWeights(embedding, layers, norm, merged(model.lm_head))


def in_fp8(weights):
    layers = [
        ReferenceLayer(*(each.to(torch.float8_e4m3fn) if each.dim() == 2 else each for each in layer))
        for layer in weights.layers
    ]
    return replace(weights, layers=layers)


@pytest.mark.parametrize(
    ("is_contiguous", "tables"), [(True, [[6, 0, 3], [4, 1]]), (False, [[6, 0, 3], [6, 1]])], ids=["sliced", "gathered"]
)
@pytest.mark.parametrize(("convert", "tolerance"), [(lambda each: each, 1e-4), (in_fp8, 0.4)], ids=["plain", "fp8"])
def test_it_gives_the_logits_of_transformers(monkeypatch, is_contiguous, tables, convert, tolerance):
    monkeypatch.setattr(reference, "BLOCK_SIZE", 4)
    model = tiny_model()
    engine = ReferenceEngine(SIZES, convert(weights_of(model)), blocks=8)
    engine.is_contiguous = is_contiguous
    found = [[] for _ in TEXTS]
    for position in range(len(TEXTS[0])):
        running = [row for row, text in enumerate(TEXTS) if position < len(text)]
        logits = engine.logits([ReferenceRow(TEXTS[row][position], position, tables[row]) for row in running]).cpu()
        for row, own in zip(running, logits, strict=True):
            found[row].append(own)
    for text, own in zip(TEXTS, found, strict=True):
        wanted = model(torch.tensor([text]), use_cache=False).logits[0]
        assert (torch.stack(own) - wanted).norm() / wanted.norm() < tolerance
