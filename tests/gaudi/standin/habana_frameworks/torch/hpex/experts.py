"""The fused mixture of experts."""

from functools import partial

import torch
from torch.nn import functional

from habana_frameworks import card

_ACTIVATIONS = {"gelu": functional.gelu, "relu": functional.relu, "silu": functional.silu}


def _flops(result, states, chosen, shares, gates, ups, downs, *_):
    return 2 * chosen.numel() * (gates[0].numel() + ups[0].numel() + downs[0].numel())


@card.kernel(
    "mixture_of_experts(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w1, "
    "Tensor[] w2, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor",
    flops=_flops,
)
def _mix(states, chosen, shares, gates, ups, downs, is_permuted, activation, first, last):
    project = functional.linear if is_permuted else torch.matmul
    activate = _ACTIVATIONS[activation]
    total = states.new_zeros(states.shape)
    for expert, gate, up, down in zip(range(first, last + 1), gates, ups, downs, strict=True):
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        total += share * project(activate(project(states, gate)) * project(states, up), down)
    return total


def _fp8_schema(overload, scale):
    return (
        f"mixture_of_experts.{overload}(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, "
        f"Tensor[] w1, Tensor[] w2, Tensor[] w3, {scale} d_scale_hidden_states, "
        f"{scale}[] d_scale_intermediate_hidden_states, {scale}[] d_scale_w1, {scale}[] d_scale_w2, "
        f"{scale}[] d_scale_w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
    )


@card.kernel(_fp8_schema("fp8", "Tensor"))
@card.kernel(_fp8_schema("fp8_scalars", "float"))
def _mix_in_fp8(states, chosen, shares, gates, ups, downs, scale, inner_scales, *others):
    """The activations between the products are rounded to FP8 too, each expert's by a scale of its own."""
    gate_scales, up_scales, down_scales, is_permuted, activation, first, last = others
    project = partial(_project, is_permuted=is_permuted)
    total = states.new_zeros(states.shape, dtype=torch.float32)
    for at, expert in enumerate(range(first, last + 1)):
        gate = project(states, scale, gates[at], gate_scales[at])
        inner = _ACTIVATIONS[activation](gate) * project(states, scale, ups[at], up_scales[at])
        rounded, _ = torch.ops.hpu.cast_to_fp8_v2(inner, 1 / inner_scales[at], False, False, states.dtype)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        total += share * project(rounded, inner_scales[at], downs[at], down_scales[at])
    return total.bfloat16()


@card.kernel(_fp8_schema("fp8_dynamic", "Tensor").replace("Tensor[] d_scale_intermediate_hidden_states, ", ""))
def _mix_in_dynamic_fp8(states, chosen, shares, gates, ups, downs, scale, *others):
    """Between the products, each token's activations are taken to get the scale at which they fill the range."""
    gate_scales, up_scales, down_scales, is_permuted, activation, first, last = others
    total = states.new_zeros(states.shape, dtype=torch.float32)
    for at, expert in enumerate(range(first, last + 1)):
        gate = _project(states, scale, gates[at], gate_scales[at], is_permuted)
        inner = _ACTIVATIONS[activation](gate) * _project(states, scale, ups[at], up_scales[at], is_permuted)
        inner_scale = (inner.abs().amax(-1, keepdim=True).float() + 1e-8) / 240
        rounded, _ = torch.ops.hpu.cast_to_fp8_v2(inner, 1 / inner_scale, False, False, states.dtype)
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        total += share * _project(rounded, inner_scale, downs[at], down_scales[at], is_permuted)
    return total.bfloat16()


def _project(inputs, input_scale, weight, weight_scale, is_permuted):
    return torch.ops.hpu.fp8_gemm_v2(
        inputs, False, weight, is_permuted, None, torch.bfloat16, input_scale, weight_scale
    )
