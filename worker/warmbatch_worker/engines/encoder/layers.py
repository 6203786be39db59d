"""An encoder's own modules, run on tokens laid end to end. Only attention and pooling know where a text ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.encoder_support import PostNormLayer
from warmbatch_worker.architectures.table import encoder_support

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Embeddings(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.words = model.get_input_embeddings()
        original = getattr(model, "embeddings", None)  # T5 has only word embeddings.
        self.norm = original.LayerNorm if original else nn.Identity()
        first_position = encoder_support(model.config).first_position(model.config)
        places = original.position_embeddings.weight[first_position:] if original else None
        if types := getattr(original, "token_type_embeddings", None):
            places = places + types.weight[0]
        self.places: Tensor | None
        self.register_buffer("places", places)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        states = self.words(tokens)
        out: Tensor = self.norm(states if self.places is None else states + self.places.index_select(0, positions))
        return out


class PostNormBlock(nn.Module):
    """A layer that normalizes after each residual connection, as BERT does."""

    def __init__(self, layer: nn.Module, paths: PostNormLayer) -> None:
        super().__init__()
        part = layer.get_submodule
        self.qkv = _joined([part(paths.query), part(paths.key), part(paths.value)])
        self.output = part(paths.output)
        self.first_norm = part(paths.attention_norm)
        self.up = part(paths.up)
        self.activation = part(paths.activation)
        self.down = part(paths.down)
        self.second_norm = part(paths.mlp_norm)

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        states = self.first_norm(self.output(attend(*self.qkv(states).chunk(3, -1))).add_(states))
        out: Tensor = self.second_norm(self.down(self.activation(self.up(states))).add_(states))
        return out


class PreNormBlock(nn.Module):
    """A layer that normalizes before its attention and its MLP, as T5 does."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention = block.layer[0].SelfAttention
        dense = block.layer[-1].DenseReluDense
        self.qkv = _joined([attention.q, attention.k, attention.v])
        self.output = attention.o
        self.first_norm = block.layer[0].layer_norm
        self.second_norm = block.layer[-1].layer_norm
        self.gated = getattr(dense, "wi_1", None)
        self.up = dense.wi if self.gated is None else dense.wi_0
        self.activation = dense.act
        self.down = dense.wo

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        states = self.output(attend(*self.qkv(self.first_norm(states)).chunk(3, -1))).add_(states)
        normed = self.second_norm(states)
        inner = self.activation(self.up(normed))
        out: Tensor = self.down(inner if self.gated is None else inner * self.gated(normed)).add_(states)
        return out


def layers_of(model: Any) -> list[nn.Module]:
    support = encoder_support(model.config)
    layers = model.get_submodule(support.layers)
    if support.layer is None:
        return [PreNormBlock(block) for block in layers]
    return [PostNormBlock(layer, support.layer) for layer in layers]


def last_norm(model: Any) -> nn.Module:
    path = encoder_support(model.config).final_norm
    norm: nn.Module = model.get_submodule(path) if path else nn.Identity()
    return norm


def position_bias(model: Any, context: int) -> Tensor | None:
    """Return `[1, heads, context, context]` for a model that scores by distance. A shorter text takes its corner."""
    compute_bias = encoder_support(model.config).position_bias
    if compute_bias is None:
        return None
    bias: Tensor = compute_bias(model, context)
    return bias.contiguous()


def _joined(linears: list[Any]) -> nn.Linear:
    has_bias = linears[0].bias is not None
    joined = nn.Linear(linears[0].in_features, sum(each.out_features for each in linears), has_bias, device="meta")
    names = ["weight", "bias"] if has_bias else ["weight"]
    joined.load_state_dict({name: torch.cat([getattr(each, name) for each in linears]) for name in names}, assign=True)
    return joined.requires_grad_(False)
