"""The CPU kernels against torch, at sizes that are not whole tiles, vectors or slabs."""

import platform
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.planned.cpu import onednn
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, as_tensor, padded
from warmbatch_worker.engines.planned.cpu.kernels.elementwise import GELU_TANH, SILU, activate, gate
from warmbatch_worker.engines.planned.cpu.linear import Linear
from warmbatch_worker.engines.planned.cpu.panels import FloatPanels, Int8Panels, Int8Weight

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


def int8_arithmetic(dtype=torch.float32, threads=2):
    return replace(Arithmetic.of(dtype, threads), rounds_to_int8=True)


def applied(linear, states):
    return linear.write(states, np.full((len(states), linear.width), np.nan, np.float32))[:, : linear.outputs]


@settings(max_examples=25)
@given(
    rows=st.sampled_from([1, 5, 7, 97, 271]),
    inputs=st.sampled_from([1, 65, 770, 3100]),
    outputs=st.sampled_from([1, 64, 200]),
    threads=st.integers(1, 7),
    is_extreme=st.booleans(),
)
def test_int8_sums_are_exact(rows, inputs, outputs, threads, is_extreme):
    torch.manual_seed(0)
    weight = torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8)
    levels = torch.randint(-127, 128, (rows, inputs)).float()
    if is_extreme:  # An instruction that sums bytes in 16 bits would saturate.
        weight[:], levels[:] = -128, -128
    levels[:, 0] = -128
    states = padded(levels.clamp(min=-127.5))  # So the scale is 1, and the tie goes to the even -128.
    linear = Linear(Int8Weight(weight, torch.ones(outputs)), None, int8_arithmetic(threads=threads))
    exact = (levels.double() @ weight.double().T).float().numpy()
    assert np.array_equal(applied(linear, states), exact)
    twice = padded(torch.from_numpy(exact))
    linear.add(states, twice)
    assert np.array_equal(twice[:, :outputs], 2 * exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_int8_keeps_the_small_inputs_beside_a_huge_one(dtype):
    torch.manual_seed(0)
    weight, bias, values = torch.randn(70, 200).to(dtype), torch.randn(70), torch.randn(9, 200)
    values[:, 3], weight[:, 3] = 60, 0
    values[-1] = 0
    arithmetic = int8_arithmetic(dtype)
    out = applied(Linear(weight, bias, arithmetic), padded(values, arithmetic.inputs))
    exact = (values @ weight.float().T + bias).numpy()
    assert (out - exact).std() < 0.06 * exact.std()  # Without the rotation, a step of 60 / 127.5 would leave 0.13.
    assert np.array_equal(out[-1], bias)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_int8_does_not_round_a_nan_away(value):
    states = padded(torch.ones(2, 70))
    states[0, 69] = value
    out = applied(Linear(torch.ones(3, 70), None, int8_arithmetic()), states)
    assert np.isfinite(out).tolist() == [[False] * 3, [True] * 3]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="oneDNN is used only for AMX")
class TestOneDnn:
    @pytest.mark.parametrize("rows", [1, 17, 300])
    def test_it_gives_our_kernels_results(self, rows):
        torch.manual_seed(0)
        arithmetic = int8_arithmetic()
        states = padded(torch.randn(rows, 130))
        small = Int8Weight(torch.randint(-60, 60, (70, 130), dtype=torch.int8), torch.rand(70), 128)  # Never saturates.
        floats = torch.randn(70, 130)
        for theirs, ours in (
            (onednn.OneDnnInt8(small, arithmetic), Int8Panels(small, arithmetic)),
            (onednn.OneDnnFloats(floats), FloatPanels(floats, arithmetic)),
        ):
            for accumulate in (False, True):
                expected, out = padded(torch.ones(rows, 70)), padded(torch.ones(rows, 70))
                ours.multiply(states, expected, accumulate)
                theirs.multiply(states, out, accumulate)
                np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-3)

    def test_int8_is_exact_whether_or_not_it_passes_its_trial(self):
        weight = Int8Weight(torch.full((64, 64), -128, dtype=torch.int8), torch.ones(64))
        linear = Linear(weight, None, replace(int8_arithmetic(), has_amx=True))
        assert (applied(linear, padded(torch.full((3, 64), 127.5))) == -128 * 127 * 64).all()

    @pytest.mark.parametrize("fault", [None, "order", "error"])
    def test_the_trial_finds_a_sum_whose_order_depends_on_the_batch(self, fault, monkeypatch):
        def prepacked(weight):
            def product(inputs):
                if fault == "error":
                    raise RuntimeError("could not create a primitive")
                terms = inputs[0].float() * weight.float()
                terms = terms.flip(1) if fault and len(inputs) == 96 else terms
                return torch.from_numpy(terms.numpy().cumsum(1)[:, -1]).bfloat16().expand(len(inputs), -1)

            return product

        monkeypatch.setattr(onednn, "_prepacked", prepacked)
        assert onednn.passes_trial.__wrapped__(64, 576, torch.bfloat16, 2) == (fault is None)
