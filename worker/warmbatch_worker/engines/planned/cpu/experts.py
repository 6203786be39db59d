"""A mixture of experts as plain linear layers, which the CPU's kernels can then take over."""

from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.engines.planned.experts import ExpertWeights, experts_of, linear_of, returns_scores


class MixtureOfExperts(nn.Module):
    """Each expert gets its tokens in one product. A token's experts are added in their order, whatever the batch."""

    def __init__(self, original: Any, config: Any) -> None:
        super().__init__()
        self.router = linear_of(original.gate.weight)
        self.experts = nn.ModuleList(map(_Expert, experts_of(original)))
        self.shared = getattr(original, "shared_expert", None)
        self.shared_gate = getattr(original, "shared_expert_gate", None)
        self._chosen = config.num_experts_per_tok
        self._is_normalized = getattr(config, "norm_topk_prob", True)
        self._returns_scores = returns_scores(original)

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
    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        self.gate_and_up = linear_of(torch.cat([weights.gate, weights.up]))
        self.down = linear_of(weights.down)
        self.act_fn = weights.activation

    def forward(self, tokens: Tensor) -> Any:
        gate, up = self.gate_and_up(tokens).chunk(2, -1)
        return self.down(self.act_fn(gate) * up)
