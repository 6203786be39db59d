"""Stacks Llama 4's experts. Quantizers save a layer for each, and transformers stacks those only for other types."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Maker = Callable[[], Tensor]

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_stacked_experts(makers: dict[str, Maker]) -> dict[str, Maker]:
    """Return the makers by name, with those of each mixture's experts replaced by two for its stacks."""
    result = {}
    mixtures: dict[str, dict[tuple[int, str], Maker]] = defaultdict(dict)
    for name, maker in makers.items():
        if expert := _EXPERT.fullmatch(name):
            mixtures[expert[1]][int(expert[2]), expert[3]] = maker
        else:
            result[name] = maker
    for mixture, layers in mixtures.items():
        numbers = range(1 + max(number for number, _ in layers))
        for stack, parts in _STACKS.items():
            # A stack that lacks a part is left out, and is then missed like any other weight.
            if all((number, part) in layers for number in numbers for part in parts):
                experts = [[layers[number, part] for part in parts] for number in numbers]
                result[f"{mixture}.{stack}"] = partial(_stacked, experts)
    return result


def _stacked(experts: list[list[Maker]]) -> Tensor:
    """Return `[experts, inputs, outputs]`."""
    return torch.stack([torch.cat([make() for make in parts]).T for parts in experts])
