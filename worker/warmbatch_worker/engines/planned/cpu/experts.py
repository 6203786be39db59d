"""A mixture of experts as plain linear layers, which the CPU's kernels can then take over."""

from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.engines.planned.experts import ExpertWeights, MixtureParts, gated, linear_of


class MixtureOfExperts(nn.Module):
    """Each expert gets its tokens in one product. A token's experts are added in their order, whatever the batch."""

    def __init__(self, parts: MixtureParts) -> None:
        super().__init__()
        self.router = linear_of(parts.router, parts.router_bias)
        self.experts = nn.ModuleList(map(_Expert, parts.experts))
        self.shared = parts.shared
        self.shared_gate = parts.shared_gate
        self._chosen = parts.chosen
        self._is_normalized = parts.is_normalized
        self._scales_inputs = parts.scales_inputs
        self._returns_scores = parts.returns_scores

    def forward(self, states: Tensor) -> Any:
        tokens = states.flatten(0, -2)
        weights, chosen = self._route(scores := self.router(tokens))
        order = chosen.flatten().argsort(stable=True)
        out = torch.zeros_like(tokens)
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        for expert, places in zip(self.experts, order.split(counts), strict=True):
            if len(places):
                rows = places // self._chosen
                shares = weights.flatten()[places, None]
                out[rows] += expert(tokens[rows] * shares) if self._scales_inputs else expert(tokens[rows]) * shares
        if self.shared is not None:
            shared = self.shared(tokens)
            out += shared if self.shared_gate is None else _sigmoid(self.shared_gate(tokens)) * shared
        return (out.view(states.shape), scores) if self._returns_scores else out.view(states.shape)

    def _route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights of each token's experts, and their numbers."""
        if self._scales_inputs:
            highest, chosen = scores.topk(self._chosen)
            return _sigmoid(highest), chosen
        weights, chosen = scores.softmax(-1).topk(self._chosen)
        if self._is_normalized:
            weights = weights / sum(weights.unbind(-1), torch.tensor(0.0))[:, None]
        return weights, chosen


class _Expert(nn.Module):
    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        biases = [each for each in (weights.gate_bias, weights.up_bias) if each is not None]
        self.gate_and_up = linear_of(torch.cat([weights.gate, weights.up]), torch.cat(biases) if biases else None)
        self.down = linear_of(weights.down, weights.down_bias)
        self.act_fn = weights.activation
        self._limit = weights.limit

    def forward(self, tokens: Tensor) -> Any:
        gate, up = self.gate_and_up(tokens).chunk(2, -1)
        return self.down(gated(gate, up, self.act_fn, self._limit))


def _sigmoid(values: Tensor) -> Tensor:
    """Torch's own rounds the last few rows of a batch differently."""
    return nn.functional.pad(values[..., None], (0, 1)).softmax(-1)[..., 0]
