"""From a text's token states to its vector: the model's pooling, and the layers after it."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.table import encoder_support
from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout, LaterLayer
from warmbatch_worker.errors import Refused


def pool(mode: str, states: Tensor, lengths: Tensor, unpooled: Tensor) -> Tensor:
    """Return a vector for each text. `states` is `[texts, tokens, width]`, and the others are `[texts, 1]`."""
    places = torch.arange(states.shape[1], device=states.device)
    counted = (places >= unpooled) & (places < lengths)
    if mode == "max":
        return states.masked_fill(~counted[..., None], -torch.inf).amax(1)
    chosen = {"cls": places == unpooled, "lasttoken": places == lengths - 1, "weightedmean": counted * (places + 1)}
    weights = chosen.get(mode, counted).to(states.dtype)
    total = weights.sum(1, keepdim=True)
    return (weights[:, None] @ states)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def head_of(model: Any) -> nn.Sequential:
    """Return the layers that make a classifier's logits of its pooled vector."""
    head = encoder_support(model.config).head
    assert head
    part = model.get_submodule
    return nn.Sequential(part(head.dense), getattr(nn, head.activation)(), part(head.output)).float()


def later_layers(layout: EmbeddingLayout) -> nn.Sequential:
    return nn.Sequential(*(_layer(each) for each in layout.later if each.kind != "Dropout")).requires_grad_(False)


def _layer(layer: LaterLayer) -> nn.Module:
    if layer.weights is None:
        return _Normalize()
    if layer.weights.suffix == ".safetensors":
        weights = safetensors.torch.load_file(layer.weights)
    else:
        weights = torch.load(layer.weights, "cpu", weights_only=True)
    module = _Dense(layer) if layer.kind == "Dense" else _Norm(len(weights["norm.weight"]))
    module.load_state_dict(weights)
    return module


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class _Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, vectors: Tensor) -> Tensor:
        out: Tensor = self.norm(vectors)
        return out


class _Dense(nn.Module):
    def __init__(self, layer: LaterLayer) -> None:
        super().__init__()
        config = layer.config
        sizes = (config["in_features"], config["out_features"])
        named = config.get("activation_function", "torch.Tanh")
        name = named.rpartition(".")[2]
        if not named.startswith("torch.") or name not in ("Identity", *nn.modules.activation.__all__):
            raise Refused(
                f"The model's Dense module has the activation {named}, which is not torch's; use another model."
            )
        self.linear = nn.Linear(*sizes, config.get("bias", True))
        self.activation = getattr(nn, name)()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        out: Tensor = self.activation(self.linear(vectors))
        return out if self.residual is None else out + self.residual(vectors)
