"""Moves a model's weights to a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def ties_kept(model: nn.Module) -> Iterator[None]:
    """Make the modules that shared a parameter before the block share one after it.

    Where a device's tensors cannot take the place of the host's, as in Gaudi's lazy mode, torch gives each module a
    new parameter. Tied embeddings would then be held twice, and would no longer match the names of new weights.
    """
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    yield
    for first, *others in names.values():
        for other in others:
            owner, _, attribute = other.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def move_offloaded(model: Any, device: str) -> None:
    """Move the weights that are in memory, and have accelerate's hooks read the others from disk onto the device."""
    with ties_kept(model):
        model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))
    for module in model.modules():
        if hook := getattr(module, "_hf_hook", None):
            for each in getattr(hook, "hooks", [hook]):  # Accelerate wraps several hooks of a module in one.
                each.execution_device = device
