"""A mixture of experts in which no shape depends on the routing, and no token is dropped."""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.planned.experts import ExpertWeights, experts_of, is_mixture, linear_of, returns_scores


def make_mixtures_static(model: Any, rank: int = 0, ranks: int = 1) -> None:
    """Replace each of the model's mixtures, and keep only this rank's share of the experts."""
    for name in [name for name, module in model.named_modules() if is_mixture(module)]:
        model.set_submodule(name, StaticMixture(model.get_submodule(name), model.config, rank, ranks))
        model.config.output_router_logits = False  # Transformers would look for the scores of its own router.


class StaticMixture(nn.Module):
    """Routes the tokens, and adds up what the ranks' experts and any shared expert make of them.

    The routers are bare weights, so FP8 leaves them alone: their rounding would send tokens to other experts.
    """

    def __init__(self, original: Any, config: Any, rank: int, ranks: int) -> None:
        super().__init__()
        weights = list(experts_of(original))
        count = len(weights) // ranks
        own = weights[rank * count : (rank + 1) * count]
        if ranks > 1:  # A view would keep the other ranks' experts in memory.
            own = [each._replace(gate=each.gate.clone(), up=each.up.clone(), down=each.down.clone()) for each in own]
        self.router = original.gate.weight
        self.experts: nn.Module = DenseExperts(nn.ModuleList(map(GatedExpert, own)), first=rank * count)
        self.shared = getattr(original, "shared_expert", None)
        if self.shared is not None:
            self.shared_router = original.shared_expert_gate.weight
        self._chosen = config.num_experts_per_tok
        self._is_normalized = getattr(config, "norm_topk_prob", True)
        self._is_split = ranks > 1
        self._returns_scores = returns_scores(original)

    def forward(self, states: Tensor) -> Any:
        tokens = states.flatten(0, -2)
        scores = linear(tokens, self.router)
        shares, chosen = scores.float().softmax(-1).topk(self._chosen)
        if self._is_normalized:
            shares = shares / shares.sum(-1, keepdim=True)
        out = self.experts(tokens, chosen, shares.to(tokens.dtype))
        if self._is_split:
            distributed.all_reduce(out)
        if self.shared is not None:
            out = out + linear(tokens, self.shared_router).sigmoid() * self.shared(tokens)
        return (out.view(states.shape), scores) if self._returns_scores else out.view(states.shape)


class DenseExperts(nn.Module):
    """Every expert computes every token, and counts only for the tokens that chose it."""

    def __init__(self, members: nn.ModuleList, first: int) -> None:
        """`first` is the router's number for the first of the members."""
        super().__init__()
        self.members = members
        self.first = first

    def forward(self, tokens: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`chosen` has each token's experts, and `shares` their parts in its output."""
        out = torch.zeros_like(tokens, dtype=torch.float32)
        chosen = chosen.int()
        for number, expert in enumerate(self.members, self.first):
            share = (shares * (chosen == number)).sum(-1, keepdim=True)
            # An expert may overflow on a token that it was not made for, and zero times infinity is a NaN.
            out = out + torch.where(share == 0, 0.0, share * expert(tokens))
        return out.to(tokens.dtype)


class GatedExpert(nn.Module):
    def __init__(self, weights: ExpertWeights) -> None:
        super().__init__()
        self.gate_proj = linear_of(weights.gate)
        self.up_proj = linear_of(weights.up)
        self.down_proj = linear_of(weights.down)
        self.act_fn = weights.activation

    def forward(self, tokens: Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(tokens)) * self.up_proj(tokens))
