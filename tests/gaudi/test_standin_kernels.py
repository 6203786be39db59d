"""The stand-in's fused kernels."""

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch import hpu as hthpu
from habana_frameworks.torch.hpex.kernels import FusedSDPA, RotaryPosEmbeddingMode, apply_rotary_pos_emb
from torch.nn.functional import scaled_dot_product_attention

from warmbatch_worker.engines.padded.gaudi_repairs import patch_transformers


@pytest.fixture
def states():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, 5, 8, generator=generator) for heads in (4, 2, 2)]


@pytest.mark.parametrize(("side", "valid"), [("left", slice(2, 5)), ("right", slice(0, 3))])
@pytest.mark.parametrize("recomputes", [False, True])
def test_causal_attention_ignores_the_padding(states, side, valid, recomputes):
    lengths = torch.tensor([3, 3], device="hpu")
    on_card = [each.to("hpu") for each in states]
    result = FusedSDPA.apply(*on_card, None, 0.0, True, None, "fast", recomputes, lengths, side)
    expected = scaled_dot_product_attention(*[each[:, :, valid] for each in states], is_causal=True, enable_gqa=True)
    torch.testing.assert_close(result.cpu()[:, :, valid], expected)


def test_attention_is_one_operation_which_writes_its_probabilities_unless_it_recomputes(states):
    q, k, v = (each.to("hpu") for each in states)
    with card.count() as tiled:
        FusedSDPA.apply(q, k, v)
    with card.count() as whole, hthpu.sdp_kernel(enable_recompute=False):
        FusedSDPA.apply(q, k, v)
    queries = 2 * 4 * 5
    assert (tiled.operations, tiled.times_read([q, k, v])) == ({"sdpa_recomp_fwd": 1}, 1)
    assert tiled.matrix_flops == whole.matrix_flops == 2 * 2 * queries * 5 * 8
    assert tiled.bytes_written == q.nbytes + 2 * queries * 4 + 4
    assert whole.bytes_written == q.nbytes + queries * 5 * 4 + 1


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("gemma", {"sdpa_fwd"}),
        ("gpt_neox", {"rotary_pos_embedding"}),
        ("mistral", {"rms_norm", "rotary_pos_embedding", "sdpa_fwd"}),
        ("mixtral", {"rms_norm", "rotary_pos_embedding", "sdpa_fwd", "mixture_of_experts"}),
        ("qwen3-moe", {"rms_norm", "rotary_pos_embedding", "sdpa_fwd", "mixture_of_experts"}),
    ],
)
def test_optimum_habanas_models_give_stock_logits_through_the_kernels(stock, name, kernels):
    patch_transformers()
    from transformers import AutoModelForCausalLM

    folder, expected = stock["fused"][name]
    model = AutoModelForCausalLM.from_pretrained(folder).to("hpu")
    options = {} if name == "gpt_neox" else {"use_flash_attention": True}
    tokens = torch.arange(9, device="hpu")[None]
    with card.count() as counts, torch.no_grad():
        logits = model(tokens, attention_mask=torch.ones_like(tokens), **options).logits
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert kernels <= counts.operations.keys()


def test_attention_has_the_bridges_limits(states):
    q, k, v = (each.to("hpu") for each in states)
    with pytest.raises(AssertionError, match="Lengths need is_causal"):
        FusedSDPA.apply(q, k, v, None, 0.0, False, None, "None", None, torch.tensor([3, 3], device="hpu"))
    with pytest.raises(AssertionError, match="four dimensions"):
        FusedSDPA.apply(q, k, v, torch.zeros(5, 5, device="hpu"))
    with pytest.raises(AssertionError, match="another device"):
        FusedSDPA.apply(*states)
    with pytest.raises(TypeError):
        FusedSDPA.apply(q, k, v, is_causal=True)


@pytest.mark.parametrize(("mode", "expected"), [("BLOCKWISE", [-3, -4, 1, 2]), ("PAIRWISE", [-2, 1, -4, 3])])
def test_a_quarter_turn_in_each_mode_comes_back_in_the_tables_float32(mode, expected):
    vector = torch.tensor([1, 2, 3, 4], dtype=torch.bfloat16, device="hpu")
    cos, sin = torch.zeros(4, device="hpu"), torch.ones(4, device="hpu")
    turned = apply_rotary_pos_emb(vector, cos, sin, None, 0, RotaryPosEmbeddingMode[mode])
    assert (turned.tolist(), turned.dtype) == (expected, torch.float32)
