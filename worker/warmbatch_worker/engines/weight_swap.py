"""Copies other weights into a model's own tensors, so that the graphs that were recorded over those stay valid."""

from typing import Any

import torch

from warmbatch_worker.errors import Refused


def check_same_tensors(served: Any, other: Any) -> None:
    """Raise `Refused` unless both models have parameters of the same names and shapes."""
    old = {name: parameter.shape for name, parameter in served.named_parameters()}
    new = {name: parameter.shape for name, parameter in other.named_parameters()}
    if differing := [name for name in old | new if old.get(name) != new.get(name)]:
        raise Refused(f"The new weights and the model differ in {min(differing)}; start a worker for them.")


@torch.no_grad()
def swap_tensors(served: Any, other: Any) -> None:
    """Serve the other model's weights, and leave it with the old ones, so that a second call undoes the first."""
    theirs = dict(other.named_parameters())
    for name, parameter in served.named_parameters():
        old = parameter.to(theirs[name].device, copy=True)
        parameter.copy_(theirs[name])
        theirs[name].data = old
