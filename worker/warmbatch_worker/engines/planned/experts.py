"""Reads transformers' mixtures of experts. Version 4.55 keeps a module for each expert, and 5 stacks their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class ExpertWeights(NamedTuple):
    """An expert computes `down(activation(gate(x)) * up(x))`."""

    gate: Tensor
    up: Tensor
    down: Tensor
    activation: nn.Module


def is_mixture(module: nn.Module) -> bool:
    return type(module).__name__.endswith("SparseMoeBlock")


def returns_scores(mixture: Any) -> bool:
    """Return whether the layer around the mixture expects the router's scores beside its output."""
    return isinstance(mixture.experts, nn.ModuleList)


def experts_of(mixture: Any) -> Iterator[ExpertWeights]:
    """Yield each expert's weights, without copying them."""
    experts = mixture.experts
    if not hasattr(experts, "gate_up_proj"):
        for each in experts:
            names = ("w1", "w3", "w2") if hasattr(each, "w1") else ("gate_proj", "up_proj", "down_proj")
            gate, up, down = (getattr(each, name).weight for name in names)
            yield ExpertWeights(gate, up, down, each.act_fn)
    else:
        for gate_and_up, down in zip(experts.gate_up_proj, experts.down_proj, strict=True):
            gate, up = gate_and_up.chunk(2)
            yield ExpertWeights(gate, up, down, experts.act_fn)


def linear_of(weight: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    return linear
