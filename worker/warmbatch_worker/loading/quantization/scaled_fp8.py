"""FP8 on CUDA: measures the largest input of each linear layer, and converts the layers to torch's scaled product."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor, nn

from warmbatch_worker.engines.scaled_linear import LARGEST_FP8, ScaledLinear
from warmbatch_worker.errors import Refused, damaged_measurements, not_finite

_HEADROOM = 2  # A job's inputs may be this many times the largest that the calibration saw.
_MULTIPLE = 16  # The product takes only such sizes.
_ROUTERS = ("gate", "router")  # Their rounding would send tokens to other experts.
# Layers that read the same input get the same scales, so that they can run as one product.
_FIRST_SIBLING = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


class InputMeter:
    """Keeps the largest magnitude that each of a model's convertible layers is given."""

    def __init__(self, model: Any) -> None:
        self._largest: dict[nn.Module, Tensor] = {}
        self._layers = _convertible_layers(model)
        for layer in self._layers.values():
            layer.register_forward_pre_hook(self._observe)

    def save(self, path: Path) -> None:
        found = {name: self._largest[layer].item() for name, layer in self._layers.items() if layer in self._largest}
        if not all(map(math.isfinite, found.values())):
            raise not_finite()
        path.write_bytes(msgspec.json.encode(found))

    def _observe(self, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel():
            largest = inputs[0].abs().amax()
            self._largest[layer] = largest.maximum(self._largest.get(layer, largest))


@torch.no_grad()
def convert(model: Any, path: Path, place: Callable[[nn.Module], None]) -> None:
    """Convert the model in place. It goes to the device a layer at a time, so the original is never there whole."""
    largest_inputs = _read(path)
    groups = defaultdict(list)
    for name in sorted(_convertible_layers(model).keys() & largest_inputs.keys()):
        parent, _, own = name.rpartition(".")
        groups[parent, _FIRST_SIBLING.get(own, own)].append(name)
    for names in groups.values():
        layers = {name: model.get_submodule(name) for name in names}
        place(nn.ModuleList(layers.values()))
        weight_scale = _scale_for(max(layer.weight.abs().amax().item() for layer in layers.values()))
        input_scale = _scale_for(_HEADROOM * max(largest_inputs[name] for name in names))
        for name, layer in layers.items():
            model.set_submodule(name, ScaledLinear(layer, weight_scale, input_scale))


def _convertible_layers(model: Any) -> dict[str, nn.Linear]:
    """Return the layers by name, or refuse a model that they are only a small part of."""
    head = model.get_output_embeddings()  # It decides the token, and is a small part of the work.
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear
        and layer is not head
        and name.rpartition(".")[2] not in _ROUTERS
        and not any(size % _MULTIPLE for size in layer.weight.shape)
    }
    tables = {each.weight for each in model.modules() if each is head or isinstance(each, nn.Embedding)}
    weights = sum(each.numel() for each in model.parameters() if each not in tables)
    if (share := sum(layer.weight.numel() for layer in layers.values()) / weights) < 0.5:
        raise Refused(
            f"On CUDA, FP8 converts plain linear layers whose sizes are multiples of {_MULTIPLE}, and those hold only "
            f"{share:.0%} of this model's layers' weights; leave FP8 out."
        )
    return layers


def _read(path: Path) -> dict[str, float]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Annotated[float, msgspec.Meta(ge=0)]])
    except (OSError, msgspec.DecodeError) as error:
        raise damaged_measurements(error) from error


def _scale_for(largest: float) -> float:
    return largest / LARGEST_FP8 or 1.0
