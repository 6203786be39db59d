"""The fused mixture of experts."""

import torch
from torch.nn import functional

from habana_frameworks import card


def _flops(result, states, chosen, shares, gates, ups, downs, *_):
    return 2 * chosen.numel() * (gates[0].numel() + ups[0].numel() + downs[0].numel())


@card.kernel(
    "mixture_of_experts(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, Tensor[] w1, "
    "Tensor[] w2, Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor",
    flops=_flops,
)
def _mix(states, chosen, shares, gates, ups, downs, is_permuted, activation, first, last):
    project = functional.linear if is_permuted else torch.matmul
    activate = {"gelu": functional.gelu, "relu": functional.relu, "silu": functional.silu}[activation]
    total = states.new_zeros(states.shape)
    for expert, gate, up, down in zip(range(first, last + 1), gates, ups, downs, strict=True):
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        total += share * project(activate(project(states, gate)) * project(states, up), down)
    return total
