"""Other weights in a model's own tensors, so that graphs that were recorded over those stay valid."""

from typing import Any

import torch

from warmbatch_worker.errors import Refused


def check_same_tensors(served: Any, fresh: Any) -> None:
    old, new = ({name: each.shape for name, each in model.named_parameters()} for model in (served, fresh))
    if odd := min((name for name in old | new if old.get(name) != new.get(name)), default=None):
        raise Refused(f"The new weights and the model differ in {odd}; start a worker for them.")


@torch.no_grad()
def swap_tensors(served: Any, other: Any) -> None:
    """`other` is left with what was served, so a second call undoes the first."""
    theirs = dict(other.named_parameters())
    for name, parameter in served.named_parameters():
        old = parameter.to(theirs[name].device, copy=True)
        parameter.copy_(theirs[name])
        theirs[name].data = old
