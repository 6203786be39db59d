"""The stand-in's FP8 operations, and Neural Compressor's path for a card on top of them."""

import pytest
import torch
from habana_frameworks import card
from habana_frameworks.torch.hpex.kernels import FusedSDPA, fp8_fused_sdpa

FP8 = torch.float8_e4m3fn


def to_fp8(values, scale):
    return torch.ops.hpu.cast_to_fp8_v2(values, scale, False, False, FP8)[0]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to("hpu")


def relative_error(found, wanted):
    return float((found.float() - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("kind", [float, torch.tensor, lambda scale: torch.tensor(scale).to("hpu")])
def test_a_cast_multiplies_by_its_scale_rounds_and_ends_at_240(kind):
    stored = to_fp8(torch.tensor([0.5, 8.4, 120.0, 150.0, -1e6]).to("hpu"), kind(2.0))
    assert stored.dtype == FP8
    assert torch.ops.hpu.cast_from_fp8(stored, kind(0.5), torch.float32).tolist() == [0.5, 8, 120, 120, -120]


def test_a_product_undoes_both_scales_and_counts_a_byte_for_each_value():
    left, right = random(2, 3, 8, 32), random(2, 3, 16, 32, seed=1)
    operands = to_fp8(left, 16.0), False, to_fp8(right, 4.0), True
    with card.count() as counts:
        product = torch.ops.hpu.fp8_gemm_v2(*operands, None, torch.bfloat16, 1 / 16, 1 / 4)
    assert 0.01 < relative_error(product, left @ right.mT) < 0.06
    assert (counts.bytes_read, counts.bytes_written) == (left.numel() + right.numel(), 2 * product.numel())
    assert counts.flops_by_operation == {"fp8_gemm_v2": 2 * product.numel() * 32}
    with pytest.raises(RuntimeError, match="takes FP8 tensors"):
        torch.ops.hpu.fp8_gemm_v2(left, False, operands[2], True, None, torch.bfloat16, 1.0, 1.0)


def test_fused_attention_in_fp8_is_close_to_the_plain_one():
    query, key, value = random(2, 4, 9, 16), random(2, 2, 9, 16, seed=1), random(2, 2, 9, 16, seed=2)
    lengths = torch.tensor([9, 5]).to("hpu")
    wanted = FusedSDPA.apply(query, key, value, None, 0.0, True, None, "None", True, lengths)
    form = {"is_causal": True, "valid_seq_len": lengths}
    measured, largest, _ = fp8_fused_sdpa(query, key, value, is_amax_s=True, **form)
    assert relative_error(measured, wanted) < 1e-5
    assert largest.item() == 1  # A first token attends only to itself.
    scales = {"d_scale_q": 1 / 4, "d_scale_k": 1 / 8, "d_scale_v": 1 / 16, "q_scale_s": 64.0, "d_scale_s": 1 / 64}
    output, _, _ = fp8_fused_sdpa(
        to_fp8(query, 4.0), to_fp8(key, 8.0), to_fp8(value, 16.0), q_scale_o=32.0, **scales, **form
    )
    assert 0.01 < relative_error(torch.ops.hpu.cast_from_fp8(output, 1 / 32, torch.float32), wanted) < 0.1


def test_a_cache_in_fp8_is_written_by_index():
    cache = torch.zeros(3, 2, dtype=FP8, device="hpu")
    slots, new = torch.tensor([2]).to("hpu"), to_fp8(torch.tensor([[1.0, -3.0]]).to("hpu"), 1.0)
    copied = cache.index_copy(0, slots, new)
    assert not cache.float().any()
    assert cache.index_copy_(0, slots, new).float().tolist() == copied.float().tolist() == [[0, 0], [0, 0], [1, -3]]
