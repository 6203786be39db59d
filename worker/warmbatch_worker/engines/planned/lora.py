"""Applies each token's LoRA adapter in torch operations, whose shapes do not depend on which adapter that is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear


class LoraWeights(NamedTuple):
    """What an adapter adds to a linear layer's output: `inputs @ down.T @ up.T`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale.


def lora_weights_of(layer: Any) -> dict[int, LoraWeights]:
    """Return a linear layer's LoRA weights, by the adapter's number."""
    return getattr(layer, "lora_weights", {})


class LoraHooks:
    """A token goes through all adapters' ranks side by side, and those that are not its own are zeroed."""

    adapters: Tensor  # The number of each token's adapter. It is set before a pass.

    def __init__(self, model: Any) -> None:
        for layer in filter(lora_weights_of, model.modules()):
            own = lora_weights_of(layer)
            like = model.get_input_embeddings().weight  # The layer's own may be in FP8.
            owners = [number for number, each in own.items() for _ in range(len(each.down))]
            layer.register_buffer("downs", torch.cat([each.down for each in own.values()]).to(like), persistent=False)
            layer.register_buffer("ups", torch.cat([each.up for each in own.values()], 1).to(like), persistent=False)
            layer.register_buffer("owners", torch.tensor(owners, device=like.device), persistent=False)
            layer.register_forward_hook(self._add)

    def _add(self, layer: Any, inputs: tuple[Tensor], out: Tensor) -> Tensor:
        low = torch.where(self.adapters[:, None] == layer.owners, linear(inputs[0], layer.downs), 0.0)
        return out + linear(low, layer.ups)
