"""An encoder's own modules, run on tokens laid end to end. Only attention and pooling know where a text ends."""

from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.encoder_support import PostNormLayer, RotaryLayer, Visibility
from warmbatch_worker.architectures.table import encoder_support
from warmbatch_worker.engines.encoder.attention import PackAttention
from warmbatch_worker.engines.encoder.rotary import Rotary


class Embeddings(nn.Module):
    places: Tensor | None  # The embeddings of the positions, with that of the first token type.
    type_shift: Tensor | None  # What the second token type adds instead.

    def __init__(self, model: Any) -> None:
        super().__init__()
        support = encoder_support(model.config)
        self.words = model.get_input_embeddings()
        self.norm = _module_at(model, support.embedding_norm)
        places = type_shift = None
        original = getattr(model, "embeddings", None)
        if positions := getattr(original, "position_embeddings", None):
            places = positions.weight[support.first_position(model.config) :]
        if types := getattr(original, "token_type_embeddings", None):
            places = places + types.weight[0]
            type_shift = types.weight[1].float() - types.weight[0] if len(types.weight) > 1 else None
        self.register_buffer("places", places)
        self.register_buffer("type_shift", type_shift)

    def forward(self, tokens: Tensor, positions: Tensor, types: Tensor) -> Tensor:
        states = self.words(tokens)
        if self.places is not None:
            states = states + self.places.index_select(0, positions)
        if self.type_shift is not None:
            states = (states + types[:, None] * self.type_shift).to(states.dtype)
        out: Tensor = self.norm(states)
        return out


class Block(nn.Module):
    """A layer. Its attention mixes the tokens, and the rest of it works on each token alone."""

    def forward(self, states: Tensor, attention: PackAttention, kept: Tensor | None = None) -> Tensor:
        """Return the new states: those of all tokens, or only those whose indices are in `kept`."""
        mixed = self._attend(states, attention)
        if kept is not None:
            return self._finish(states.index_select(0, kept), mixed.index_select(0, kept))
        return self._finish(states, mixed)

    def _attend(self, states: Tensor, attention: PackAttention) -> Tensor:
        raise NotImplementedError

    def _finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        raise NotImplementedError


class PostNormBlock(Block):
    """A layer that normalizes after each residual connection, as BERT does."""

    def __init__(self, layer: nn.Module, paths: PostNormLayer, heads: int) -> None:
        super().__init__()
        part = layer.get_submodule
        self.qkv = _joined([part(paths.query), part(paths.key), part(paths.value)])
        self.output = part(paths.output)
        self.first_norm = part(paths.attention_norm)
        self.up = part(paths.up)
        self.activation = part(paths.activation)
        self.down = part(paths.down)
        self.second_norm = part(paths.mlp_norm)
        self._heads = heads

    def _attend(self, states: Tensor, attention: PackAttention) -> Tensor:
        query, key, value = self.qkv(states).view(len(states), 3, self._heads, -1).unbind(1)
        return attention(query, key, value, Visibility())

    def _finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        states = self.first_norm(self.output(mixed).add_(states))
        out: Tensor = self.second_norm(self.down(self.activation(self.up(states))).add_(states))
        return out


class PreNormBlock(Block):
    """A layer that normalizes before its attention and its MLP, as T5 does."""

    def __init__(self, block: Any, heads: int) -> None:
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
        self._heads = heads

    def _attend(self, states: Tensor, attention: PackAttention) -> Tensor:
        query, key, value = self.qkv(self.first_norm(states)).view(len(states), 3, self._heads, -1).unbind(1)
        return attention(query, key, value, Visibility())

    def _finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        states = self.output(mixed).add_(states)
        normed = self.second_norm(states)
        inner = self.activation(self.up(normed))
        out: Tensor = self.down(inner if self.gated is None else inner * self.gated(normed)).add_(states)
        return out


class RotaryBlock(Block):
    """A layer of ModernBERT or of a decoder."""

    def __init__(
        self, layer: nn.Module, paths: RotaryLayer, config: Any, visibility: Visibility, rotary: Rotary
    ) -> None:
        super().__init__()
        part = layer.get_submodule
        self.attention_norm = part(paths.attention_norm)
        self.qkv = _joined([part(path) for path in paths.query_key_value])
        self.query_norm = _module_at(layer, paths.query_norm)
        self.key_norm = _module_at(layer, paths.key_norm)
        self.rotary = rotary
        self.output = part(paths.output)
        self.output_norm = _module_at(layer, paths.output_norm)
        self.mlp_norm = part(paths.mlp_norm)
        self.gate_up = _joined([part(path) for path in paths.gate_up])
        self.activation = part(paths.activation)
        self.down = part(paths.down)
        self.down_norm = _module_at(layer, paths.down_norm)
        self._visibility = visibility
        key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        self._heads = [config.num_attention_heads, key_heads, key_heads]

    def _attend(self, states: Tensor, attention: PackAttention) -> Tensor:
        projected = self.qkv(self.attention_norm(states)).view(len(states), sum(self._heads), -1)
        query, key, value = projected.split(self._heads, 1)
        query, key = self.rotary(self.query_norm(query), self.key_norm(key), attention.positions)
        return attention(query, key, value, self._visibility)

    def _finish(self, states: Tensor, mixed: Tensor) -> Tensor:
        states = self.output_norm(self.output(mixed)).add_(states)
        gate, up = self.gate_up(self.mlp_norm(states)).chunk(2, -1)
        out: Tensor = self.down_norm(self.down(self.activation(gate) * up)).add_(states)
        return out


def blocks_of(model: Any, numbers: range, visibility: tuple[Visibility, ...], context: int) -> list[Block]:
    """Return the blocks that run the model's layers with these numbers."""
    config = model.config
    support = encoder_support(config)
    layers = model.get_submodule(support.layers)
    if support.layer is None:
        return [PreNormBlock(layers[number], config.num_attention_heads) for number in numbers]
    if isinstance(support.layer, PostNormLayer):
        return [PostNormBlock(layers[number], support.layer, config.num_attention_heads) for number in numbers]
    layer_of_kind = {visibility[number]: layers[number] for number in numbers}
    rotary = {kind: Rotary(model, layer, kind.reach is not None, context) for kind, layer in layer_of_kind.items()}
    return [
        RotaryBlock(layers[number], support.layer, config, visibility[number], rotary[visibility[number]])
        for number in numbers
    ]


def last_norm(model: Any) -> nn.Module:
    return _module_at(model, encoder_support(model.config).final_norm)


def position_bias(model: Any, context: int) -> Tensor | None:
    """Return `[1, heads, context, context]` for a model that scores by distance. A shorter text takes its corner."""
    compute_bias = encoder_support(model.config).position_bias
    if compute_bias is None:
        return None
    bias: Tensor = compute_bias(model, context)
    return bias.contiguous()


def _module_at(owner: nn.Module, path: str | None) -> nn.Module:
    return owner.get_submodule(path) if path else nn.Identity()


def _joined(linears: list[Any]) -> nn.Linear:
    """Return one layer that gives the outputs of all. The originals lose their weights, so that none is held twice."""
    has_bias = linears[0].bias is not None
    joined = nn.Linear(linears[0].in_features, sum(each.out_features for each in linears), has_bias, device="meta")
    names = ["weight", "bias"] if has_bias else ["weight"]
    joined.load_state_dict({name: torch.cat([getattr(each, name) for each in linears]) for name in names}, assign=True)
    for each in linears:
        each.to("meta")
    return joined.requires_grad_(False)
