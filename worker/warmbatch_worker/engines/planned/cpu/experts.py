"""A mixture of experts as plain linear layers, which the CPU's kernels can then take over.

Transformers 4.55 keeps a module for each expert, and version 5 stacks their weights. Both are converted.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn


def is_mixture(module: nn.Module) -> bool:
    return type(module).__name__.endswith("SparseMoeBlock")


class MixtureOfExperts(nn.Module):
    """Each expert gets its tokens in one product. A token's experts are added in their order, whatever the batch."""

    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        self.router = _linear(original.gate.weight)
        self.experts = nn.ModuleList(_experts_of(original.experts))
        self.shared = getattr(original, "shared_expert", None)
        self.shared_gate = getattr(original, "shared_expert_gate", None)
        self._chosen = config.num_experts_per_tok
        self._is_normalized = getattr(config, "norm_topk_prob", True)
        self._returns_scores = isinstance(original.experts, nn.ModuleList)

    def forward(self, states: Tensor) -> Any:
        tokens = states.flatten(0, -2)
        weights, chosen = (scores := self.router(tokens)).softmax(-1).topk(self._chosen)
        if self._is_normalized:
            weights = weights / sum(weights.unbind(-1), torch.tensor(0.0))[:, None]
        order = chosen.flatten().argsort(stable=True)
        out = torch.zeros_like(tokens)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        for expert, places in zip(self.experts, order.split(counts), strict=True):
            if len(places):
                rows = places // self._chosen
                out[rows] += expert(tokens[rows]) * weights.flatten()[places, None]
        if self.shared is not None and self.shared_gate is not None:
            # A sigmoid. Torch's own rounds the last few rows of a batch differently.
            share = nn.functional.pad(self.shared_gate(tokens), (0, 1)).softmax(-1)[:, :1]
            out += share * self.shared(tokens)
        return (out.view(states.shape), scores) if self._returns_scores else out.view(states.shape)


class _Expert(nn.Module):
    def __init__(self, gate_and_up: Tensor, down: Tensor, activation: Any) -> None:
        super().__init__()
        self.gate_and_up = _linear(gate_and_up)
        self.down = _linear(down)
        self.act_fn = activation

    def forward(self, tokens: Tensor) -> Any:
        gate, up = self.gate_and_up(tokens).chunk(2, -1)
        return self.down(self.act_fn(gate) * up)


def _experts_of(original: Any) -> Iterator[_Expert]:
    if not isinstance(original, nn.ModuleList):
        yield from (
            _Expert(*pair, original.act_fn) for pair in zip(original.gate_up_proj, original.down_proj, strict=True)
        )
        return
    for each in original:
        names = ("w1", "w3", "w2") if hasattr(each, "w1") else ("gate_proj", "up_proj", "down_proj")
        gate, up, down = (getattr(each, name).weight for name in names)
        yield _Expert(torch.cat([gate, up]), down, each.act_fn)


def _linear(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return linear
