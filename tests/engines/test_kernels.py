"""The CPU kernels against torch, at sizes that are not whole tiles, vectors or slabs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Linear, as_tensor, padded
from warmbatch_worker.engines.planned.cpu.elementwise import GELU_TANH, SILU, activate, gate

pytestmark = pytest.mark.main_environment_only


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 5, 7, 264, 271]),
    inputs=st.sampled_from([1, 65, 770, 1601]),
    outputs=st.sampled_from([1, 64, 200]),
    threads=st.integers(1, 7),
    bfloat16_checkpoint=st.booleans(),
)
def test_linear(dtype, rows, inputs, outputs, threads, bfloat16_checkpoint):
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    weight = (weight.bfloat16() if bfloat16_checkpoint else weight).to(dtype)
    arithmetic = Arithmetic.of(dtype, threads)
    states, linear = padded(torch.randn(rows, inputs), arithmetic.inputs), Linear(weight, bias, arithmetic)
    out = linear.write(states, np.full((rows, linear.width), np.nan, np.float32))
    exact = as_tensor(states)[:, :inputs].double() @ weight.double().T + bias
    np.testing.assert_allclose(out[:, :outputs], exact, atol=5e-4)

    alone = Linear(weight, bias, Arithmetic.of(dtype, 1)).write(states[-1:], np.empty_like(out[-1:]))
    assert np.array_equal(alone, out[-1:])


@pytest.mark.parametrize(
    ("curve", "stock"), [(SILU, torch.nn.SiLU()), (GELU_TANH, torch.nn.GELU("tanh"))], ids=["silu", "gelu"]
)
def test_activations(curve, stock):
    values = torch.cat([torch.linspace(-120, 120, 9999), torch.tensor([-1e9, 1e9, 0.0])])
    ours = padded(values)
    activate(ours, *curve)
    np.testing.assert_allclose(ours[: len(values)], stock(values.double()), rtol=1e-6, atol=1e-7)


def test_bfloat16_is_rounded_as_torch_rounds_it():
    torch.manual_seed(0)
    values = torch.cat([torch.randn(254) * 100, torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])])
    out = np.empty((1, 256), np.uint16)
    gate(padded(torch.cat([torch.full([256], 128.0), values / 128]))[None], *SILU, out)  # SiLU(128) is 128.
    assert torch.equal(as_tensor(out)[0], values.bfloat16())
