"""An encoder's own modules, run on tokens laid end to end. Only attention and pooling know where a text ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.loading.embedding_layout import first_position

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# For each family: its list of layers; and in a layer q, k, v, the output, a norm, up, the activation, down and a norm.
_BERT = (
    "encoder.layer",
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
)
_PATHS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "mpnet": ("encoder.layer", *(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_BERT[6:]),
    "distilbert": (
        "transformer.layer",
        *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
        *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
    ),
}


class Embeddings(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.words = model.get_input_embeddings()
        stock = getattr(model, "embeddings", None)  # T5 has only the words'.
        self.norm = stock.LayerNorm if stock else nn.Identity()
        places = stock.position_embeddings.weight[first_position(model.config) :] if stock else None
        if types := getattr(stock, "token_type_embeddings", None):
            places = places + types.weight[0]
        self.places: Tensor | None
        self.register_buffer("places", places)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        states = self.words(tokens)
        out: Tensor = self.norm(states if self.places is None else states + self.places.index_select(0, positions))
        return out


class NormAfter(nn.Module):
    """BERT's kind of layer."""

    def __init__(self, parts: list[Any]) -> None:
        super().__init__()
        self.qkv = _joined(parts[:3])
        self.output, self.first_norm, self.up, self.activation, self.down, self.second_norm = parts[3:]

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        states = self.first_norm(self.output(attend(*self.qkv(states).chunk(3, -1))).add_(states))
        out: Tensor = self.second_norm(self.down(self.activation(self.up(states))).add_(states))
        return out


class NormBefore(nn.Module):
    """T5's kind of layer."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        attention, dense = block.layer[0].SelfAttention, block.layer[-1].DenseReluDense
        self.qkv, self.output = _joined([attention.q, attention.k, attention.v]), attention.o
        self.first_norm, self.second_norm = block.layer[0].layer_norm, block.layer[-1].layer_norm
        self.gated = getattr(dense, "wi_1", None)
        self.up = dense.wi if self.gated is None else dense.wi_0
        self.activation, self.down = dense.act, dense.wo

    def forward(self, states: Tensor, attend: Attend) -> Tensor:
        states = self.output(attend(*self.qkv(self.first_norm(states)).chunk(3, -1))).add_(states)
        normed = self.second_norm(states)
        inner = self.activation(self.up(normed))
        out: Tensor = self.down(inner if self.gated is None else inner * self.gated(normed)).add_(states)
        return out


def layers_of(model: Any) -> list[nn.Module]:
    if model.config.model_type == "t5":
        return [NormBefore(block) for block in model.encoder.block]
    listed, *paths = _PATHS[model.config.model_type]
    return [NormAfter([layer.get_submodule(path) for path in paths]) for layer in model.get_submodule(listed)]


def last_norm(model: Any) -> nn.Module:
    norm: nn.Module = model.encoder.final_layer_norm if model.config.model_type == "t5" else nn.Identity()
    return norm


def position_bias(model: Any, context: int) -> Tensor | None:
    """`[1, heads, context, context]`, for the models that score by distance. A shorter text takes its corner."""
    bias: Tensor | None = None
    if model.config.model_type == "t5":
        bias = model.encoder.block[0].layer[0].SelfAttention.compute_bias(context, context)
    elif model.config.model_type == "mpnet":
        bias = model.encoder.compute_position_bias(torch.empty(1, context))
    return None if bias is None else bias.contiguous()


def _joined(linears: list[Any]) -> nn.Linear:
    has_bias = linears[0].bias is not None
    joined = nn.Linear(linears[0].in_features, sum(each.out_features for each in linears), has_bias, device="meta")
    names = ["weight", *["bias"] * has_bias]
    joined.load_state_dict({name: torch.cat([getattr(each, name) for each in linears]) for name in names}, assign=True)
    return joined.requires_grad_(False)
