"""Samples tokens with torch, on any device."""

import torch
from torch import Tensor

from warmbatch_worker.engines.sampler import SamplingArgs


def sample_with_torch(logits: Tensor, row_args: list[SamplingArgs]) -> list[int]:
    largest, tokens = logits.max(-1)
    if rows := [row for row, args in enumerate(row_args) if args.temperature]:
        shifted = (logits[rows] - largest[rows, None]).nan_to_num(nan=0.0, neginf=-torch.inf)
        tokens[rows] = sample_at_random(
            shifted, logits.new_tensor([row_args[row] for row in rows]), needs_sorting(row_args)
        )
    return tokens.masked_fill(largest == -torch.inf, -1).tolist()


def needs_sorting(row_args: list[SamplingArgs]) -> bool:
    return any(args.top_k or args.top_p < 1 for args in row_args)


def sample_at_random(logits: Tensor, row_args: Tensor, sort: bool) -> Tensor:
    """Return a token for each row. A row's largest logit must be 0, and `row_args` has its `SamplingArgs`."""
    temperature, top_k, top_p, floor, uniform = row_args.T[..., None]
    weights = (logits / temperature).exp()
    last = logits.shape[1] - 1
    if sort:
        ordered = weights.sort(descending=True).values
        kth = ordered.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        edge = torch.where(top_p < 1, _first_to_reach(ordered * (ordered >= kth), top_p), last)
        floor = floor.maximum(kth).maximum(ordered.gather(1, edge))
    return _first_to_reach(weights * (weights >= floor), uniform)[:, 0]


def _first_to_reach(weights: Tensor, share: Tensor) -> Tensor:
    """Return the first index at which the running sum of each row's weights reaches that share of their total.

    A sum computed in parallel can dip, or rise at a weight of zero, so it cannot simply be searched.
    """
    mass = weights.cumsum(-1).masked_fill(weights == 0, -1.0)
    places = torch.arange(weights.shape[1], device=weights.device)
    has_reached = mass >= share * mass.amax(-1, keepdim=True)
    return torch.where(has_reached, places, weights.shape[1] - 1).amin(-1, keepdim=True)
