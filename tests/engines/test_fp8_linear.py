"""Inputs are rounded as compressed-tensors rounds them, and an FP8 layer's products agree with each other."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from warmbatch_worker.checkpoints.quantized.base import InputScheme
from warmbatch_worker.engines.fp8_linear import Fp8Linear, plain_product, scaled_product
from warmbatch_worker.engines.input_rounding import InputRounding

DYNAMIC_SCHEMES = [
    InputScheme(is_fp8=is_fp8, is_symmetric=is_symmetric, group_size=group_size)
    for is_fp8, is_symmetric in ((True, True), (False, True), (False, False))
    for group_size in (None, 16)
]


def states_of(seed, tokens, magnitude=1.0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(tokens, 64, generator=generator) ** 3 * magnitude


@settings(max_examples=60)
@given(st.sampled_from(DYNAMIC_SCHEMES), st.integers(0, 999), st.integers(1, 5), st.sampled_from([1e-4, 1.0, 1e4]))
def test_a_token_is_rounded_as_the_library_rounds_it_whatever_runs_beside_it(scheme, seed, tokens, magnitude):
    states = states_of(seed, tokens + 1, magnitude)[None]
    states[0, -1] = 0
    arguments = QuantizationArgs(
        num_bits=8,
        type="float" if scheme.is_fp8 else "int",
        symmetric=scheme.is_symmetric,
        strategy="group" if scheme.group_size else "token",
        group_size=scheme.group_size,
        dynamic=True,
    )
    theirs = fake_quantize(states, *compute_dynamic_scales_and_zp(states, arguments, None), arguments)
    rounding = InputRounding(scheme, {})
    assert rounding(states)[:, :-1].equal(theirs[:, :-1])
    assert rounding(states[:, :1]).equal(rounding(states)[:, :1])
    assert not rounding(states)[0, -1].any()


def layer_for(scheme, dtype, largest=448.0):
    torch.manual_seed(0)
    plain = nn.Linear(64, 48, dtype=dtype).requires_grad_(False)
    scales = plain.weight.float().abs().amax(1, keepdim=True) / 448
    weight = (plain.weight / scales).to(torch.float8_e4m3fn)
    rounding = InputRounding(scheme, {"input_scale": torch.tensor(0.02)}, largest)  # Some inputs saturate.
    return Fp8Linear(plain, weight, scales, rounding, scaled_product)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("is_static", [False, True])
def test_the_product_in_fp8_equals_that_of_the_expanded_values(dtype, tolerance, is_static):
    layer = layer_for(InputScheme(is_fp8=True, is_static=is_static), dtype)
    states = states_of(1, 5).to(dtype)
    torch.testing.assert_close(layer(states[None])[0], plain_product(layer, states), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_static", [False, True])
def test_half_the_range_holds_the_same_values(is_static):
    scheme = InputScheme(is_fp8=True, is_static=is_static)
    whole, half = (layer_for(scheme, torch.float32, largest) for largest in (448.0, 224.0))
    states = states_of(2, 5)
    assert (half.weight.float().abs().max(), half.rounding.encode(states)[0].float().abs().max()) == (224, 224)
    torch.testing.assert_close(half(states), whole(states), atol=1e-4, rtol=0)
