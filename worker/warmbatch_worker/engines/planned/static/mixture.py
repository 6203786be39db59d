"""A mixture of experts in which no shape depends on the routing, and no token is dropped."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.planned.experts import ExpertWeights, MixtureParts, gated, is_mixture, linear_of, parts_of


def make_mixtures_static(model: Any, rank: int = 0, ranks: int = 1) -> None:
    """Replace each of the model's mixtures, and keep only this rank's share of the experts."""
    for name in [name for name, module in model.named_modules() if is_mixture(module)]:
        model.set_submodule(name, StaticMixture(parts_of(model.get_submodule(name), model.config), rank, ranks))
        model.config.output_router_logits = False  # Transformers would look for the scores of its own router.


class StaticMixture(nn.Module):
    """Routes the tokens, and adds up what the ranks' experts and any shared expert make of them.

    The routers are bare weights, so FP8 leaves them alone: their rounding would send tokens to other experts.
    """

    def __init__(self, parts: MixtureParts, rank: int, ranks: int) -> None:
        super().__init__()
        count = len(parts.experts) // ranks
        own = parts.experts[rank * count : (rank + 1) * count]
        if ranks > 1:  # A view would keep the other ranks' experts in memory.
            own = [each._replace(gate=each.gate.clone(), up=each.up.clone(), down=each.down.clone()) for each in own]
        self.router = parts.router
        self.router_bias = parts.router_bias
        members = nn.ModuleList(map(GatedExpert, own))
        self.experts: nn.Module = DenseExperts(members, first=rank * count, scales_inputs=parts.scales_inputs)
        self.shared = parts.shared
        self.shared_router = None if parts.shared_gate is None else parts.shared_gate.weight
        self._chosen = parts.chosen
        self._is_normalized = parts.is_normalized
        self._scales_inputs = parts.scales_inputs
        self._is_split = ranks > 1
        self._returns_scores = parts.returns_scores

    def forward(self, states: Tensor) -> Any:
        tokens = states.flatten(0, -2)
        shares, chosen = self._route(scores := linear(tokens, self.router, self.router_bias))
        out = self.experts(tokens, chosen, shares.to(tokens.dtype))
        if self._is_split:
            distributed.all_reduce(out)
        if self.shared is not None:
            shared = self.shared(tokens)
            out = out + (
                shared if self.shared_router is None else linear(tokens, self.shared_router).sigmoid() * shared
            )
        return (out.view(states.shape), scores) if self._returns_scores else out.view(states.shape)

    def _route(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shares of each token's experts, and their numbers."""
        if self._scales_inputs:
            highest, chosen = scores.float().topk(self._chosen)
            return highest.sigmoid(), chosen
        shares, chosen = scores.float().softmax(-1).topk(self._chosen)
        return shares / shares.sum(-1, keepdim=True) if self._is_normalized else shares, chosen


class DenseExperts(nn.Module):
    """Every expert computes every token, and counts only for the tokens that chose it."""

    def __init__(self, members: nn.ModuleList, first: int, scales_inputs: bool) -> None:
        """`first` is the router's number for the first of the members."""
        super().__init__()
        self.members = members
        self.first = first
        self._scales_inputs = scales_inputs

    @property
    def is_plain(self) -> bool:
        """Whether the experts are gated layers without biases or limits, whose outputs are weighted."""
        return not self._scales_inputs and all(expert.limit is None for expert in self.members)

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` has each token's experts, and `shares` their parts in its output."""
        out = torch.zeros_like(tokens, dtype=torch.float32)
        chosen = chosen.int()
        for number, expert in enumerate(self.members, self.first):
            share = (shares * (chosen == number)).sum(-1, keepdim=True)
            part = expert(tokens * share) if self._scales_inputs else share * expert(tokens)
            # An expert may overflow on a token that it was not made for, and zero times infinity is a NaN.
            out = out + torch.where(share == 0, 0.0, part)
        return out.to(tokens.dtype)


class GatedExpert(nn.Module):
    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        self.gate_proj = linear_of(weights.gate, weights.gate_bias)
        self.up_proj = linear_of(weights.up, weights.up_bias)
        self.down_proj = linear_of(weights.down, weights.down_bias)
        self.act_fn = weights.activation
        self.limit = weights.limit

    def forward(self, tokens: Tensor) -> Any:
        return self.down_proj(gated(self.gate_proj(tokens), self.up_proj(tokens), self.act_fn, self.limit))
